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

const Room& find_gpu(const std::string& id, std::span<const Room> rooms) {
  constexpr std::size_t kLongestIndex = 3;
  const auto index = id.size() <= kLongestIndex ? parse_integer<int>(id) : std::nullopt;
  const Room* found = nullptr;
  for (const Room& room : rooms) {
    if (index ? room.index != *index : !uuid_matches(room.gpu, id)) continue;
    if (found != nullptr) {
      throw Error(Code::kInvalid, fmt::format("'{}' matches more than one GPU", printable(id)),
                  fmt::format("give more of the UUID: {}", kListThem));
    }
    found = &room;
  }
  if (found == nullptr) {
    throw Error(Code::kNotFound, fmt::format("there is no GPU '{}'", printable(id)), kListThem);
  }
  return *found;
}

bool is_visible(const Room& room, const Demand& demand) {
  return !demand.visible_gpus ||
         std::any_of(demand.visible_gpus->begin(), demand.visible_gpus->end(),
                     [&](const std::string& id) { return uuid_matches(room.gpu, id); });
}

std::vector<const Room*> named_gpus(const Demand& demand, std::span<const Room> rooms) {
  std::vector<const Room*> named;
  for (const std::string& id : demand.gpus) {
    const Room& room = find_gpu(id, rooms);
    if (std::find(named.begin(), named.end(), &room) != named.end()) {
      throw Error(Code::kInvalid, fmt::format("--gpu names GPU {} twice", room.index),
                  "name each GPU once");
    }
    if (!is_visible(room, demand)) {
      throw Error(Code::kInvalid, fmt::format("CUDA_VISIBLE_DEVICES hides GPU {}", room.index),
                  "unset it, or choose a GPU that it lists");
    }
    named.push_back(&room);
  }
  return named;
}

}  // namespace

std::vector<const Room*> select_gpus(const Demand& demand, std::span<const Room> rooms) {
  if (!demand.gpus.empty()) return named_gpus(demand, rooms);
  std::vector<const Room*> visible;
  for (const Room& room : rooms) {
    if (is_visible(room, demand)) visible.push_back(&room);
  }
  if (std::ssize(visible) >= demand.count()) return visible;
  if (std::ssize(rooms) >= demand.count()) {
    throw Error(Code::kInvalid,
                fmt::format("CUDA_VISIBLE_DEVICES leaves {} of the GPUs, and the job needs {}",
                            visible.size(), demand.count()),
                "unset it, or list more GPUs in it");
  }
  throw Error(
      Code::kInvalid,
      fmt::format("{} GPUs were requested, but this machine has {}", demand.count(), rooms.size()),
      "lower --gpus");
}

}  // namespace gpuslice
