#include "kubernetes/plugin/inventory.h"

#include "policy/sharing.h"

namespace gpuslice::kubernetes {
namespace {

Occupancy occupancy_of(const ResourceOnGpu& on_gpu, const std::vector<Booking>& held,
                       const std::vector<SliceStatus>& others) {
  // Counted by ID, because an init container hands its IDs on to the containers after it.
  std::map<std::pair<std::string, std::string>, Load> by_id;
  for (const Booking& booking : held) {
    const Load each = load_of(booking.request.demand, on_gpu.memory) / booking.units_on_each_gpu();
    for (const std::string& id : booking.device_ids.ids) {
      if (gpu_of(id) != on_gpu.gpu) continue;
      Load& load = by_id[{booking.device_ids.resource, id}];
      load = either(load, each);
    }
  }
  Load taken;
  for (const auto& [id, load] : by_id) taken = taken + load;
  for (const SliceStatus& slice : others) {
    for (const GrantStatus& grant : slice.gpus) {
      if (grant.uuid != on_gpu.gpu) continue;
      const Compute compute = grant.compute_limit.value_or(Percent{}).compute;
      taken =
          taken + load_of(Grant{.memory = grant.memory_limit, .compute = compute}, on_gpu.memory);
    }
  }
  return {.memory = on_gpu.memory, .unmanaged = on_gpu.unmanaged, .taken = taken};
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
        return !may_share(booking.is_enforced(), resource.is_enforced()) &&
               booking.is_on(on_gpu.gpu);
      };
      const bool is_open = on_gpu.problem.empty() && std::ranges::none_of(held, is_in_the_way);
      int free =
          is_open ? how_many_fit(resource.piece_of(on_gpu), occupancy_of(on_gpu, held, others)) : 0;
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
                        on_gpu != nullptr ? on_gpu->index : GpuIndex(INT_MAX));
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
