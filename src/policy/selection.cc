#include "policy/selection.h"

#include "base/error.h"
#include "base/text.h"

namespace gpuslice {
namespace {

constexpr const char* kListThem = "'gpuslice ls' lists the GPUs by index and UUID";

// "GPU-" or "MIG-" may be left out, unless what remains could be an index.
bool uuid_matches(const GpuUuid& uuid, const std::string& id) {
  const std::string prefix = lower_case(id);
  // CUDA gives programs an instance's UUID as bytes, which they spell as they would a GPU's.
  if (uuid.digits() == GpuUuid{id}.digits()) return true;
  const bool has_kind = prefix.starts_with("gpu-") || prefix.starts_with("mig-");
  return !id.empty() && lower_case(has_kind ? uuid.text : uuid.digits()).starts_with(prefix);
}

bool is_named(const GpuState& gpu_state, const std::string& id) {
  const auto index = GpuIndex::parse(id);
  return index ? gpu_state.index == *index : uuid_matches(gpu_state.gpu, id);
}

bool is_instance_of(const GpuState& gpu_state, const std::string& id) {
  const auto index = GpuIndex::parse(id);
  return gpu_state.parent &&
         (index ? *index == gpu_state.index.gpu : uuid_matches(*gpu_state.parent, id));
}

[[noreturn]] void throw_unknown(const std::string& id, std::span<const GpuState> gpu_states) {
  std::vector<std::string> instances;
  for (const GpuState& gpu_state : gpu_states) {
    if (is_instance_of(gpu_state, id)) instances.push_back(gpu_state.index.text());
  }
  if (instances.empty()) {
    throw Error(Code::kNotFound, fmt::format("there is no GPU '{}'", printable(id)), kListThem);
  }
  throw Error(Code::kInvalid, fmt::format("GPU {} is divided into MIG instances", printable(id)),
              "choose one of " + join(instances, ", "));
}

const GpuState& find_gpu(const std::string& id, std::span<const GpuState> gpu_states) {
  const GpuState* found = nullptr;
  for (const GpuState& gpu_state : gpu_states) {
    if (!is_named(gpu_state, id)) continue;
    if (found != nullptr) {
      throw Error(Code::kInvalid, fmt::format("'{}' matches more than one GPU", printable(id)),
                  fmt::format("give more of the UUID: {}", kListThem));
    }
    found = &gpu_state;
  }
  if (found == nullptr) throw_unknown(id, gpu_states);
  return *found;
}

bool is_visible(const GpuState& gpu_state, const Demand& demand) {
  return !demand.visible_gpus ||
         std::ranges::any_of(*demand.visible_gpus, [&](const std::string& id) {
           return uuid_matches(gpu_state.gpu, id) ||
                  (gpu_state.parent && uuid_matches(*gpu_state.parent, id));
         });
}

std::vector<const GpuState*> named_gpus(const Demand& demand, std::span<const GpuState> gpu_states,
                                        bool only_booked) {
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
    if (gpu_state.parent && demand.count() > 1 && !only_booked) {
      throw Error(
          Code::kInvalid,
          fmt::format("GPU {} is a MIG instance, and a job can have no other GPU beside one",
                      gpu_state.index),
          "name that instance alone, or only plain GPUs");
    }
    named.push_back(&gpu_state);
  }
  return named;
}

}  // namespace

std::vector<const GpuState*> instances_of(const std::string& id,
                                          std::span<const GpuState> gpu_states) {
  std::vector<const GpuState*> named;
  for (const GpuState& gpu_state : gpu_states) {
    if (is_instance_of(gpu_state, id)) named.push_back(&gpu_state);
  }
  const auto is_apart = [&](const GpuState* one) { return one->parent != named.front()->parent; };
  if (std::ranges::any_of(named, is_apart)) named.clear();  // The prefix is ambiguous.
  return named;
}

std::vector<const GpuState*> select_gpus(const Demand& demand, std::span<const GpuState> gpu_states,
                                         bool only_booked) {
  if (!demand.gpus.empty()) return named_gpus(demand, gpu_states, only_booked);
  std::vector<const GpuState*> visible;
  for (const GpuState& gpu_state : gpu_states) {
    if (is_visible(gpu_state, demand)) visible.push_back(&gpu_state);
  }
  // Instances cannot reach one another's memory, and before r570 a process sees only one.
  const bool has_enough = std::ssize(visible) >= demand.count();
  if (demand.count() > 1)
    std::erase_if(visible, [](const GpuState* one) { return one->parent.has_value(); });
  if (std::ssize(visible) >= demand.count()) return visible;
  if (has_enough) {
    throw Error(Code::kInvalid,
                fmt::format("{} GPUs were requested, but only {} {} not divided into MIG "
                            "instances, and a job can have no other GPU beside an instance",
                            demand.count(), visible.size(), visible.size() == 1 ? "is" : "are"),
                "lower --gpus");
  }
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
