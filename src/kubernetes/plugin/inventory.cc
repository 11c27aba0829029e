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

Load load_of(Bytes memory, Compute compute, const ResourceOnGpu& stock) {
  return {ratio(memory, stock.memory), ratio(compute, kWholeGpu)};
}

Load load_of_each_id(const Booking& booking, const ResourceOnGpu& stock) {
  const Demand& demand = booking.request.demand;
  const double share = demand.share ? ratio(demand.share->numerator, demand.share->denominator) : 0;
  const Load load = demand.share
                        ? Load{share, share}
                        : load_of(demand.memory.value_or(0), demand.compute.value_or(0), stock);
  const int units = booking.units_on_each_gpu();
  return {load.memory / units, load.compute / units};
}

Load load_on(const ResourceOnGpu& stock, const std::vector<Booking>& held,
             const std::vector<SliceStatus>& others) {
  // Counted by ID, because an init container hands its IDs on to the containers after it.
  std::map<std::pair<std::string, std::string>, Load> parts;
  for (const Booking& booking : held) {
    const Load each = load_of_each_id(booking, stock);
    for (const std::string& id : booking.device_ids.ids) {
      if (gpu_of(id) != stock.gpu) continue;
      Load& part = parts[{booking.device_ids.resource, id}];
      part = {std::max(part.memory, each.memory), std::max(part.compute, each.compute)};
    }
  }
  Load sum;
  const auto add = [&](Load load) { sum = {sum.memory + load.memory, sum.compute + load.compute}; };
  for (const auto& [id, part] : parts) add(part);
  for (const SliceStatus& slice : others) {
    for (const GrantStatus& grant : slice.gpus) {
      if (grant.uuid != stock.gpu) continue;
      add(load_of(grant.memory_limit, grant.compute_limit.value_or(Percent{}).compute, stock));
    }
  }
  return sum;
}

int free_units(const Resource& offer, const ResourceOnGpu& stock, Load taken) {
  constexpr double kRoundingError = 1e-6;
  double by_memory = (1 - taken.memory) * stock.units;
  // Programs outside gpuslice make a share smaller, but a GiB stays a GiB.
  if (offer.unit == Unit::kGib) {
    by_memory = (1 - taken.memory) * ratio(stock.memory, kGiB) - ratio(stock.unmanaged, kGiB);
  }
  const double fit = std::min(by_memory, (1 - taken.compute) * stock.units);
  return static_cast<int>(std::floor(fit + kRoundingError));
}

}  // namespace

Inventory take_inventory(const Catalogue& catalogue, const std::vector<Booking>& held,
                         const std::vector<SliceStatus>& others) {
  Inventory inventory;
  for (const Booking& booking : held) {
    const Resource* offer = catalogue.find(booking.device_ids.resource);
    for (const std::string& id : booking.device_ids.ids) {
      const ResourceOnGpu* stock = offer != nullptr ? offer->find(gpu_of(id)) : nullptr;
      inventory[booking.device_ids.resource][id] = stock != nullptr && stock->problem.empty();
    }
  }
  for (const Resource& offer : catalogue.offers) {
    Devices& devices = inventory[offer.resource];
    for (const ResourceOnGpu& stock : offer.stock) {
      const auto is_in_the_way = [&](const Booking& booking) {
        return booking.is_enforced() != offer.is_enforced() && booking.is_on(stock.gpu);
      };
      const bool is_open = stock.problem.empty() && std::ranges::none_of(held, is_in_the_way);
      int free = is_open ? free_units(offer, stock, load_on(stock, held, others)) : 0;
      for (int number = 0; number < stock.units; ++number) {
        if (devices.try_emplace(device_id(offer, stock.gpu, number), free > 0).second) --free;
      }
    }
  }
  return inventory;
}

Ids prefer(const Resource& offer, const Ids& available, const Ids& required, int size) {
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
          offer.is_enforced() && std::ssize(ids) >= missing && taken.size() == taken.count(gpu);
      const ResourceOnGpu* stock = offer.find(gpu);
      return std::tuple(!keeps_it_whole, offer.packed ? std::ssize(ids) : -std::ssize(ids),
                        stock != nullptr ? stock->index : INT_MAX);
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
