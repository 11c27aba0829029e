#include "kubernetes/common/offering.h"

#include "base/text.h"

namespace gpuslice::kubernetes {

void require_settled(const protocol::Configuration& configuration) {
  if (!configuration.fingerprint.empty() && !configuration.changing) return;
  throw Error(Code::kUnavailable, fmt::format("the agent's configuration is not in force yet: {}",
                                              join(configuration.pending, "; ")));
}

std::string why_withdrawn(const GpuStatus& gpu, Mode mode) {
  if (!gpu.healthy) return gpu.problem.value_or("it is unhealthy");
  if (gpu.drained) return gpu.drained->empty() ? "it is drained" : "it is drained: " + *gpu.drained;
  if (mode == Mode::kOverlap && (!gpu.mps || gpu.mps->state != "running")) {
    return "its MPS is not running";
  }
  return {};
}

}  // namespace gpuslice::kubernetes
