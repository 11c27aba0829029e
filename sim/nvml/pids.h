// What NVML calls a process, which depends on who asks.
#pragma once

#include <optional>

#include "machine/machine.h"

namespace sim::nvml {

// The calling process's view of one GPU's processes.
class PidView {
 public:
  PidView(const Machine& machine, int gpu);

  // In a process list. Nothing if the process is hidden from the caller.
  std::optional<unsigned> listed(const Account& account) const;
  // In a utilisation sample.
  std::optional<unsigned> sampled(const Account& account) const;
  // The open kernel modules from 535.113 to 560 list a process by its PID in the caller's
  // namespace, and then look for its memory under that number among the host's.
  bool loses_figures() const { return pids_ == "namespace_zero" && namespace_ != 0; }

 private:
  unsigned on_host(const Account& account) const;

  std::string_view pids_;
  unsigned offset_;
  uint64_t namespace_ = 0;  // The caller's, unless the caller gets the host's PIDs.
};

}  // namespace sim::nvml
