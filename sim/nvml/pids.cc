#include "nvml/pids.h"

#include <sys/stat.h>

namespace sim::nvml {

PidView::PidView(const Machine& machine, int gpu)
    : pids_(machine.choice(Knob::nvml_pids, gpu)), offset_(machine.get(Knob::pid_offset)) {
  struct stat own {};
  if (pids_.starts_with("namespace") && offset_ == 0 && stat("/proc/self/ns/pid", &own) == 0 &&
      own.st_ino != machine.pid_namespace) {
    namespace_ = own.st_ino;
  }
}

// To the driver, a gVisor sandbox is one process.
unsigned PidView::on_host(const Account& account) const {
  return (pids_ == "one" ? 1 : account.pid) + offset_;
}

std::optional<unsigned> PidView::listed(const Account& account) const {
  if (namespace_ == 0) return on_host(account);
  for (const Account::InnerPid& inner : account.inner_pids) {
    if (inner.pid_namespace == namespace_) return inner.pid;
  }
  return std::nullopt;
}

// Driver 560.35.03 has been seen to give a container the host's PIDs here, and its own in the
// lists.
std::optional<unsigned> PidView::sampled(const Account& account) const {
  return loses_figures() ? on_host(account) : listed(account);
}

}  // namespace sim::nvml
