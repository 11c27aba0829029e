#include "ledger/pulse.h"

#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

namespace gpuslice::ledger {
namespace {

// The word is a robust futex that this thread holds for ever. A robust pthread mutex would do, but
// it keeps list pointers next to the word, where any process of the job could damage them.
void* hold(void* word) {
  prctl(PR_SET_NAME, "gpuslice");
  robust_list_head head{};
  robust_list entry{.next = &head.list};
  head.list.next = &entry;
  head.futex_offset = reinterpret_cast<long>(word) - reinterpret_cast<long>(&entry);
  if (syscall(SYS_set_robust_list, &head, sizeof head) == 0) {
    *static_cast<std::atomic<std::uint32_t>*>(word) = syscall(SYS_gettid);
  }
  for (;;) pause();
}

}  // namespace

int start_thread(void* (*body)(void*), void* argument) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const int error = pthread_create(&thread, nullptr, body, argument);
  if (error == 0) pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return error;
}

void start_pulse(std::atomic<std::uint32_t>& word) { start_thread(hold, &word); }

}  // namespace gpuslice::ledger
