#include "kubernetes/plugin/booking.h"

#include "base/text.h"

namespace gpuslice::kubernetes {
namespace {

// In the order of their indices, which is the order in which the container's NVML has them.
std::vector<const ResourceOnGpu*> gpus_for(const Resource& resource, const Ids& ids) {
  std::vector<const ResourceOnGpu*> chosen;
  for (const auto& [gpu, its_ids] : by_gpu(ids)) {
    const ResourceOnGpu* on_gpu = chosen.emplace_back(resource.find(gpu));
    if (on_gpu == nullptr || std::ssize(its_ids) > on_gpu->units) {
      throw Error(Code::kInvalid,
                  fmt::format("{} does not have {} of {} under the configuration in force",
                              printable(gpu.text), its_ids.size(), resource.name),
                  "create the pod again");
    }
  }
  std::ranges::sort(chosen, {}, &ResourceOnGpu::index);
  return chosen;
}

void refuse_what_is_not_allowed(const Resource& resource, const Ids& ids,
                                const std::vector<const ResourceOnGpu*>& gpus) {
  if (ids.empty()) throw Error(Code::kInvalid, "no device was asked for");
  if (resource.one_each && ids.size() > 1) {
    throw Error(Code::kInvalid,
                fmt::format("a container may have only one {}, and this one asks for {}",
                            resource.name, ids.size()),
                "ask for one, or set failRequestsGreaterThanOne to false");
  }
  const auto is_instance = [](const ResourceOnGpu* on_gpu) { return on_gpu->gpu.is_instance(); };
  if (resource.unit != Unit::kGib && gpus.size() > 1 && std::ranges::any_of(gpus, is_instance)) {
    throw Error(
        Code::kInvalid,
        fmt::format("{} of {} would be several MIG instances, and a container can use only one",
                    ids.size(), resource.name),
        "ask for one");
  }
  if (resource.unit == Unit::kGib && gpus.size() > 1) {
    throw Error(Code::kInvalid,
                fmt::format("the node has {} GiB free, but no single GPU has, and a container's {} "
                            "is never split between GPUs",
                            ids.size(), resource.name),
                "ask for less, or create the pod again when others have ended");
  }
}

// The slice is one share of all of its GPUs, which may be cut into different numbers of replicas.
Fraction least_share(const std::vector<const ResourceOnGpu*>& gpus, const Ids& ids) {
  const auto groups = by_gpu(ids);
  std::vector<Fraction> shares;
  shares.reserve(gpus.size());
  for (const ResourceOnGpu* on_gpu : gpus) {
    shares.push_back({std::ssize(groups.at(on_gpu->gpu)), on_gpu->units});
  }
  return std::ranges::min(shares, [](Fraction one, Fraction other) {
    return one.numerator * other.denominator < other.numerator * one.denominator;
  });
}

}  // namespace

bool DeviceIds::overlaps(const DeviceIds& other) const {
  return resource == other.resource &&
         std::ranges::any_of(ids, [&](const std::string& id) { return other.ids.contains(id); });
}

int Booking::units_on_each_gpu() const {
  std::size_t fewest = device_ids.ids.size();
  for (const auto& [gpu, ids] : by_gpu(device_ids.ids)) fewest = std::min(fewest, ids.size());
  return static_cast<int>(fewest);
}

bool Booking::is_on(const GpuUuid& gpu) const {
  return std::ranges::count(request.demand.gpus, gpu.text) != 0;
}

Booking make_booking(const Resource& resource, const Ids& ids) {
  const std::vector<const ResourceOnGpu*> gpus = gpus_for(resource, ids);
  refuse_what_is_not_allowed(resource, ids, gpus);

  Booking booking{{resource.name, ids}};
  Request& request = booking.request;
  request.command = fmt::format("{}: {}", resource.name, ids.size());
  request.lease = Lease{.any_user = true, .enforced = resource.is_enforced()};

  Demand& demand = request.demand;
  for (const ResourceOnGpu* on_gpu : gpus) demand.gpus.push_back(on_gpu->gpu.text);
  // Each GPU has a daemon of its own, and a process can be the client of only one.
  demand.mode = gpus.size() == 1 ? resource.mode : Mode::kIsolated;
  demand.burst = resource.unit == Unit::kCappedTimeSlice;
  const Piece piece = resource.piece_of(*gpus.front());
  if (piece.memory) {
    const int count = static_cast<int>(ids.size());
    demand.memory = count * *piece.memory;
    demand.compute = compute_for(count, piece, *demand.mode);
  } else {
    demand.share = least_share(gpus, ids);
  }
  validate(demand);
  return booking;
}

std::map<GpuUuid, std::vector<std::string>> by_gpu(const Ids& ids) {
  std::map<GpuUuid, std::vector<std::string>> groups;
  for (const std::string& id : ids) groups[gpu_of(id)].push_back(id);
  return groups;
}

}  // namespace gpuslice::kubernetes
