#include "base/background_call.h"
#include "base/cold_start.h"
#include "base/error.h"
#include "base/text.h"
#include "cli/mps/command.h"
#include "client/visibility.h"
#include "nvidia/nvml.h"
#include "policy/selection.h"

namespace gpuslice::cli {
namespace {

const std::vector<nvidia::Gpu>& all_gpus() {
  static const std::vector<nvidia::Gpu> gpus = [] {
    auto found = BackgroundCall(nvidia::discover_gpus).result(Deadline(kColdStart));
    if (!found) {
      throw Error(Code::kTimeout, "NVML did not list the GPUs in " + format_duration(kColdStart),
                  "check nvidia-smi");
    }
    return *std::move(found);
  }();
  return gpus;
}

// GPUs are named here just as they are for a slice. A daemon that is running may have any of them.
std::vector<std::string> resolve(const Demand& demand, bool is_running) {
  std::vector<GpuState> gpu_states;
  for (const nvidia::Gpu& gpu : all_gpus()) {
    gpu_states.push_back({.gpu = gpu.uuid, .index = gpu.index});
    if (gpu.instance) gpu_states.back().parent = gpu.instance->parent;
  }
  std::vector<std::string> uuids;
  for (const GpuState* gpu_state : select_gpus(demand, gpu_states, is_running))
    uuids.push_back(gpu_state->gpu.text);
  return uuids;
}

// What CUDA_VISIBLE_DEVICES in `source` means to a process that is not an MPS client.
std::optional<std::vector<std::string>> visible_outside_mps(Environment source) {
  source.unset(mps::kPipeVariable);
  return visible_gpus(source);
}

}  // namespace

std::vector<std::string> wanted_gpus(const std::optional<std::string>& option) {
  const auto visible = visible_outside_mps(Environment::current());
  if (!option && !visible) return {};
  const Demand demand{.gpus = option ? words(*option, ", ") : *visible, .visible_gpus = visible};
  if (demand.gpus.empty()) {
    throw Error(Code::kInvalid,
                fmt::format("{} names no GPU", option ? "--gpu" : "CUDA_VISIBLE_DEVICES"),
                "name one, or leave it out to use them all");
  }
  return resolve(demand, /*is_running=*/false);
}

std::vector<std::string> gpus_of(const mps::Instance& instance) {
  const auto visible = visible_outside_mps(instance.process.environment());
  if (visible && visible->empty()) return {};
  return resolve({.gpus = visible.value_or(std::vector<std::string>())}, /*is_running=*/true);
}

}  // namespace gpuslice::cli
