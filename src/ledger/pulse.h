// A word of shared memory that the kernel changes when its process dies or execs.
//
// It lets one process see that another lives without a system call. It is a hint: a word with no
// pulse only means that the file locks (locks.h) must be asked.
#pragma once

#include <linux/futex.h>

#include <atomic>
#include <cstdint>

namespace gpuslice::ledger {

// Starts a detached thread with every signal blocked, since a program's signals must not be
// delivered to a thread that it does not know of. Returns 0 or an errno.
int start_thread(void* (*body)(void*), void* argument);

// Starts a thread that sleeps for the life of the process, with every signal blocked. If that
// cannot be done the word stays as it is. The word must stay mapped.
void start_pulse(std::atomic<std::uint32_t>& word);

constexpr bool has_pulse(std::uint32_t word) { return word != 0 && word <= FUTEX_TID_MASK; }

}  // namespace gpuslice::ledger
