#include "policy/selection.h"

#include "base/error.h"
#include "base/text.h"

namespace gpuslice {
namespace {

constexpr const char* kListThem = "'gpuslice ls' lists the GPUs by index and UUID";

// "GPU-" may be left out, unless what remains could be an index.
bool uuid_matches(const GpuUuid& uuid, const std::string& id) {
  const std::string prefix = lower_case(id);
  return !id.empty() &&
         lower_case(uuid.text).starts_with(prefix.starts_with("gpu-") ? prefix : "gpu-" + prefix);
}

const GpuState& find_gpu(const std::string& id, std::span<const GpuState> gpu_states) {
  constexpr std::size_t kLongestIndex = 3;
  const auto index = id.size() <= kLongestIndex ? parse_integer<int>(id) : std::nullopt;
  const GpuState* found = nullptr;
  for (const GpuState& gpu_state : gpu_states) {
    if (index ? gpu_state.index != *index : !uuid_matches(gpu_state.gpu, id)) continue;
    if (found != nullptr) {
      throw Error(Code::kInvalid, fmt::format("'{}' matches more than one GPU", printable(id)),
                  fmt::format("give more of the UUID: {}", kListThem));
    }
    found = &gpu_state;
  }
  if (found == nullptr) {
    throw Error(Code::kNotFound, fmt::format("there is no GPU '{}'", printable(id)), kListThem);
  }
  return *found;
}

bool is_visible(const GpuState& gpu_state, const Demand& demand) {
  return !demand.visible_gpus ||
         std::any_of(demand.visible_gpus->begin(), demand.visible_gpus->end(),
                     [&](const std::string& id) { return uuid_matches(gpu_state.gpu, id); });
}

std::vector<const GpuState*> named_gpus(const Demand& demand,
                                        std::span<const GpuState> gpu_states) {
  std::vector<const GpuState*> named;
  for (const std::string& id : demand.gpus) {
    const GpuState& gpu_state = find_gpu(id, gpu_states);
    if (std::find(named.begin(), named.end(), &gpu_state) != named.end()) {
      throw Error(Code::kInvalid, fmt::format("--gpu names GPU {} twice", gpu_state.index),
                  "name each GPU once");
    }
    if (!is_visible(gpu_state, demand)) {
      throw Error(Code::kInvalid, fmt::format("CUDA_VISIBLE_DEVICES hides GPU {}", gpu_state.index),
                  "unset it, or choose a GPU that it lists");
    }
    named.push_back(&gpu_state);
  }
  return named;
}

}  // namespace

std::vector<const GpuState*> select_gpus(const Demand& demand,
                                         std::span<const GpuState> gpu_states) {
  if (!demand.gpus.empty()) return named_gpus(demand, gpu_states);
  std::vector<const GpuState*> visible;
  for (const GpuState& gpu_state : gpu_states) {
    if (is_visible(gpu_state, demand)) visible.push_back(&gpu_state);
  }
  if (std::ssize(visible) >= demand.count()) return visible;
  if (std::ssize(gpu_states) >= demand.count()) {
    throw Error(Code::kInvalid,
                fmt::format("CUDA_VISIBLE_DEVICES leaves {} of the GPUs, and the job needs {}",
                            visible.size(), demand.count()),
                "unset it, or list more GPUs in it");
  }
  throw Error(Code::kInvalid,
              fmt::format("{} GPUs were requested, but this machine has {}", demand.count(),
                          gpu_states.size()),
              "lower --gpus");
}

}  // namespace gpuslice
