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

std::string why_no_capped_slices(const GpuStatus& gpu, const Config& config) {
  if (!gpu.why_no_driver_cap || config.driver_cap != DriverCap::kRequired) return {};
  return "it cannot have the driver's cap, which gpuslice.driverCap requires: " +
         *gpu.why_no_driver_cap;
}

std::vector<std::string> device_nodes_of(const GpuStatus& gpu) {
  std::vector<std::string> paths{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools",
                                 "/dev/nvidia-modeset"};
  if (gpu.mig) std::ranges::copy(gpu.mig->device_nodes, std::back_inserter(paths));
  if (gpu.minor) paths.push_back(fmt::format("/dev/nvidia{}", *gpu.minor));
  return paths;
}

}  // namespace gpuslice::kubernetes
