#include "rig/child.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"

// glibc's other name for clone(). ThreadSanitizer intercepts the usual one, and takes it for a
// fork.
extern "C" decltype(clone) __clone;  // NOLINT(bugprone-reserved-identifier)

namespace gpuslice::rig {
namespace {

constexpr std::size_t kStackSize = 32 << 10;

// It runs on the test's thread-local storage, so it must call nothing that uses any.
__attribute__((no_sanitize("address", "thread"))) int wait_for_a_signal(void* parent) {
  syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL);
  if (syscall(SYS_getppid) == reinterpret_cast<std::intptr_t>(parent)) {
    syscall(SYS_ppoll, nullptr, 0, nullptr, nullptr, 0);
  }
  return 0;
}

}  // namespace

Child::Child()
    : stack_(new char[kStackSize]),
      pid_(__clone(wait_for_a_signal, stack_.get() + kStackSize, CLONE_VM | CLONE_FILES | SIGCHLD,
                   reinterpret_cast<void*>(std::intptr_t{getpid()}))) {
  if (pid_ < 0) throw_errno("start", "a process");
}

bool Child::is_alive() {
  is_reaped_ = is_reaped_ || waitpid(pid_, nullptr, WNOHANG) == pid_;
  return !is_reaped_;
}

void Child::kill() {
  if (is_reaped_) return;
  ::kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  is_reaped_ = true;
}

}  // namespace gpuslice::rig
