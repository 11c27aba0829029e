#include "kubernetes/plugin/inventory.h"

#include <cmath>

namespace gpuslice::kubernetes {
namespace {

// Parts of one GPU.
struct Load {
  double memory = 0;
  double compute = 0;
};

double ratio(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<std::int64_t>(whole, 1));
}

Load load_of(Bytes memory, Compute compute, const ResourceOnGpu& on_gpu) {
  return {ratio(memory, on_gpu.memory), ratio(compute, kWholeGpu)};
}

Load load_of_each_id(const Booking& booking, const ResourceOnGpu& on_gpu) {
  const Demand& demand = booking.request.demand;
  const double share = demand.share ? ratio(demand.share->numerator, demand.share->denominator) : 0;
  const Load load = demand.share
                        ? Load{share, share}
                        : load_of(demand.memory.value_or(0), demand.compute.value_or(0), on_gpu);
  const int units = booking.units_on_each_gpu();
  return {load.memory / units, load.compute / units};
}

Load load_on(const ResourceOnGpu& on_gpu, const std::vector<Booking>& held,
             const std::vector<SliceStatus>& others) {
  // Counted by ID, because an init container hands its IDs on to the containers after it.
  std::map<std::pair<std::string, std::string>, Load> parts;
  for (const Booking& booking : held) {
    const Load each = load_of_each_id(booking, on_gpu);
    for (const std::string& id : booking.device_ids.ids) {
      if (gpu_of(id) != on_gpu.gpu) continue;
      Load& part = parts[{booking.device_ids.resource, id}];
      part = {std::max(part.memory, each.memory), std::max(part.compute, each.compute)};
    }
  }
  Load sum;
  const auto add = [&](Load load) { sum = {sum.memory + load.memory, sum.compute + load.compute}; };
  for (const auto& [id, part] : parts) add(part);
  for (const SliceStatus& slice : others) {
    for (const GrantStatus& grant : slice.gpus) {
      if (grant.uuid != on_gpu.gpu) continue;
      add(load_of(grant.memory_limit, grant.compute_limit.value_or(Percent{}).compute, on_gpu));
    }
  }
  return sum;
}

int free_units(const Resource& resource, const ResourceOnGpu& on_gpu, Load taken) {
  constexpr double kRoundingError = 1e-6;
  double by_memory = (1 - taken.memory) * on_gpu.units;
  // Programs outside gpuslice make a share smaller, but a GiB stays a GiB.
  if (resource.unit == Unit::kGib) {
    by_memory = (1 - taken.memory) * ratio(on_gpu.memory, kGiB) - ratio(on_gpu.unmanaged, kGiB);
  }
  const double fit = std::min(by_memory, (1 - taken.compute) * on_gpu.units);
  return static_cast<int>(std::floor(fit + kRoundingError));
}

}  // namespace

Inventory take_inventory(const Catalogue& catalogue, const std::vector<Booking>& held,
                         const std::vector<SliceStatus>& others) {
  Inventory inventory;
  for (const Booking& booking : held) {
    const Resource* resource = catalogue.find(booking.device_ids.resource);
    for (const std::string& id : booking.device_ids.ids) {
      const ResourceOnGpu* on_gpu = resource != nullptr ? resource->find(gpu_of(id)) : nullptr;
      inventory[booking.device_ids.resource][id] = on_gpu != nullptr && on_gpu->problem.empty();
    }
  }
  for (const Resource& resource : catalogue.resources) {
    Devices& devices = inventory[resource.name];
    for (const ResourceOnGpu& on_gpu : resource.gpus) {
      const auto is_in_the_way = [&](const Booking& booking) {
        return booking.is_enforced() != resource.is_enforced() && booking.is_on(on_gpu.gpu);
      };
      const bool is_open = on_gpu.problem.empty() && std::ranges::none_of(held, is_in_the_way);
      int free = is_open ? free_units(resource, on_gpu, load_on(on_gpu, held, others)) : 0;
      for (int number = 0; number < on_gpu.units; ++number) {
        if (devices.try_emplace(device_id(resource, on_gpu.gpu, number), free > 0).second) --free;
      }
    }
  }
  return inventory;
}

Ids prefer(const Resource& resource, const Ids& available, const Ids& required, int size) {
  Ids chosen = required;
  Ids unchosen = available;
  std::erase_if(unchosen, [&](const std::string& id) { return required.contains(id); });
  auto spare = by_gpu(unchosen);
  auto taken = by_gpu(required);

  while (std::ssize(chosen) < size && !spare.empty()) {
    const std::ptrdiff_t missing = size - std::ssize(chosen);
    // Lower is better. What is enforced stays on one GPU if it can, as one larger slice.
    const auto rank = [&](const auto& entry) {
      const auto& [gpu, ids] = entry;
      const bool keeps_it_whole =
          resource.is_enforced() && std::ssize(ids) >= missing && taken.size() == taken.count(gpu);
      const ResourceOnGpu* on_gpu = resource.find(gpu);
      return std::tuple(!keeps_it_whole, resource.packed ? std::ssize(ids) : -std::ssize(ids),
                        on_gpu != nullptr ? on_gpu->index : INT_MAX);
    };
    const auto best = std::ranges::min_element(spare, {}, rank);
    auto& [gpu, ids] = *best;
    taken[gpu].push_back(ids.front());
    chosen.insert(ids.front());
    ids.erase(ids.begin());
    if (ids.empty()) spare.erase(best);
  }
  return chosen;
}

}  // namespace gpuslice::kubernetes
