// The agent's side of a ledger.
//
// The job can write anything to the file, or truncate it. So these functions never map it, never
// block on it, and bound everything that they read. `fd` is open for reading and writing.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <span>

#include "ledger/suspension.h"
#include "ledger/terms.h"

namespace gpuslice::ledger {

// Arrays of kMaxGpus are in the order of Terms::gpus.
struct ProcessUsage {
  pid_t pid;                   // from the kernel, in the reader's PID namespace; 0 if outside it
  std::uint32_t nvml_pid;      // the process's own claim of what NVML calls it; 0 if it cannot tell
  std::uint32_t context_mask;  // bit i: it has a context on GPU i
  std::array<std::uint64_t, kMaxGpus> memory;
  // As in suspension.h's Presence.
  Answer answer;
  Hindrance hindrance;
  std::uint32_t idle_ms;
  bool is_calling;
};

struct GpuUsage {
  std::uint64_t memory;  // charged to live processes
  std::uint64_t peak_memory;
  std::uint64_t refusals;        // allocations refused at the cap
  std::uint64_t busy_ns;         // GPU time used so far, where launches are paced
  std::uint64_t held_ns;         // as in layout.h's HeldTime
  std::uint64_t turnover;        // all that has ever been reserved
  std::uint64_t refused_memory;  // both as in layout.h's GpuRecord
  std::uint64_t needed_memory;
};

struct Usage {
  bool intact;                    // if false, only process_count and the pids can be believed
  std::uint32_t process_count;    // live processes that have started CUDA
  std::uint32_t mps_failures;     // times that a process could not attach to MPS, or lost it
  std::int32_t last_mps_failure;  // its CUresult; 0 if the driver ran on without MPS
  std::array<GpuUsage, kMaxGpus> gpus;
  Order order;
};

// Makes an empty file into a ledger. Returns 0 or an errno.
[[nodiscard]] int create(int fd, const Terms& terms);

// Replaces the terms, whose GPUs must be the same. Running processes see either the old terms or
// the new, at their next call, even if the writer is killed half-way. Returns 0 or an errno.
[[nodiscard]] int update(int fd, const Terms& terms);

// Writes the order, and wakes the processes that wait for one. Returns 0 or an errno.
[[nodiscard]] int give(int fd, Order order);

// Fills the first `process_count` entries of `processes`.
Usage read(int fd, std::span<ProcessUsage, kMaxProcesses> processes);

// Ends the slice, unless a live process is attached: one atomic step, after which cuInit fails in
// any process that comes late. Works on a damaged ledger too. Returns whether the slice has ended.
[[nodiscard]] bool close_if_unused(int fd);

}  // namespace gpuslice::ledger
