// The GPUs that are out of service: by `gpuslice drain`, which outlasts a reboot, or by the
// configuration.
#pragma once

#include <map>

#include "agent/configurator.h"
#include "agent/journal.h"
#include "policy/gpu_state.h"

namespace gpuslice {

class Drains {
 public:
  // Reads what the last agent left.
  Drains(std::string directory, const Configurator& config);

  // With no reason, it is put back in service. Throws, and changes nothing, unless that is stored.
  void set(const GpuUuid& gpu, const std::optional<std::string>& reason);
  bool has(const GpuUuid& gpu) const { return reasons_.contains(gpu); }
  bool empty() const { return reasons_.empty(); }
  void describe(GpuState& gpu_state) const;
  void restore() { journal_.restore(); }

 private:
  std::string whole() const;

  const std::string directory_;
  const Configurator& config_;
  std::map<GpuUuid, std::string> reasons_;
  Journal journal_;
};

}  // namespace gpuslice
