#include "policy/eviction.h"

#include <tuple>

#include "policy/selection.h"

namespace gpuslice {
namespace {

// Memory and compute make the fewest victims a knapsack problem, so the search has a bound. Beyond
// it the largest go first, which is still the fewest when only memory is short.
constexpr int kMostTrials = 1000;

using Tenants = std::vector<Tenant>;

bool has(const Tenants& tenants, SliceId id) {
  return std::ranges::count(tenants, id, &Tenant::id) > 0;
}

Tenants operator+(Tenants first, const Tenants& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool yields_to(const Tenant& tenant, const Demand& demand, const Policy& policy) {
  const Tenant::Suspending& can = tenant.suspending;
  const bool is_idle = can.idle && (demand.priority >= tenant.priority || *can.idle >= can.caution);
  return can.is_possible &&
         (is_idle || tenant.priority < demand.priority ||
          (can.has_had_its_turn && policy.is_owed_a_turn && tenant.priority == demand.priority));
}

template <typename Goes>
GpuState without(GpuState gpu_state, const Goes& goes) {
  std::erase_if(gpu_state.tenants, [&](const Tenant& tenant) {
    if (!tenant.suspending.is_under_way && !goes(tenant)) return false;
    if (auto& kept = gpu_state.reservation; kept && tenant.arrival() > kept->since) {
      kept->spare_memory += tenant.memory;
      kept->spare_compute += tenant.compute;
    }
    return true;
  });
  return gpu_state;
}

template <typename Goes>
std::optional<Plan> plan_without(const Goes& goes, const Demand& demand,
                                 std::span<const GpuState> gpu_states, const Policy& policy) {
  std::vector<GpuState> left;
  left.reserve(gpu_states.size());
  for (const GpuState& gpu_state : gpu_states) left.push_back(without(gpu_state, goes));
  Placement placement = place(demand, left, policy);
  auto* plan = std::get_if<Plan>(&placement);
  return plan != nullptr ? std::optional(std::move(*plan)) : std::nullopt;
}

auto among(const Tenants& tenants) {
  return [&tenants](const Tenant& tenant) { return has(tenants, tenant.id); };
}

// Takes from the start of `candidates` until they suffice, which all of them must. Then it spares
// any that the rest can do without, the last first.
template <typename Suffices>
Tenants first_that_suffice(const Tenants& candidates, const Suffices& suffices) {
  Tenants chosen;
  for (auto next = candidates.begin(); !suffices(chosen); ++next) chosen.push_back(*next);
  for (auto i = std::ssize(chosen) - 1; i >= 0; --i) {
    Tenants fewer = chosen;
    fewer.erase(fewer.begin() + i);
    if (suffices(fewer)) chosen = std::move(fewer);
  }
  return chosen;
}

// The fewest of `candidates` that suffice, if there are no more than `most` and the search finds
// them.
template <typename Suffices>
std::optional<Tenants> search_for_fewest(Tenants candidates, std::size_t most,
                                         const Suffices& suffices) {
  // The dearest come first, so that the combinations without them are tried before any with them.
  std::ranges::stable_sort(candidates, std::greater(), [](const Tenant& tenant) {
    return std::pair(tenant.priority, tenant.memory);
  });
  int trials = 0;
  for (std::size_t count = 1; count <= most; ++count) {
    std::vector<char> is_chosen(candidates.size());
    std::fill_n(is_chosen.rbegin(), count, 1);
    do {
      if (++trials > kMostTrials) return std::nullopt;
      Tenants chosen;
      for (std::size_t i = 0; i < candidates.size(); ++i) {
        if (is_chosen[i] != 0) chosen.push_back(candidates[i]);
      }
      if (suffices(chosen)) return chosen;
    } while (std::next_permutation(is_chosen.begin(), is_chosen.end()));
  }
  return std::nullopt;
}

// Those that would yield to the demand, each once.
struct Yielders {
  Tenants idle;  // the longest idle first
  Tenants busy;  // the largest first

  Yielders(std::span<const GpuState> gpu_states, const Demand& demand, const Policy& policy) {
    for (const GpuState& gpu_state : gpu_states) {
      for (const Tenant& tenant : gpu_state.tenants) {
        Tenants& kind = tenant.suspending.idle ? idle : busy;
        if (yields_to(tenant, demand, policy) && !has(kind, tenant.id)) kind.push_back(tenant);
      }
    }
    std::ranges::stable_sort(idle, std::greater(),
                             [](const Tenant& tenant) { return tenant.suspending.idle; });
    std::ranges::stable_sort(busy, std::greater(), &Tenant::memory);
  }

  // The busy ones that have been chosen, and as many idle ones as they need.
  template <typename Suffices>
  Tenants completed(const Tenants& chosen, const Suffices& suffices) const {
    const auto with_them = [&](const Tenants& more) { return suffices(more + chosen); };
    return first_that_suffice(idle, with_them) + chosen;
  }
};

// Those that must go from one GPU, beyond `gone`, for it to take its part of the demand.
std::optional<Tenants> victims_on(const GpuState& gpu_state, const Tenants& gone, Demand demand,
                                  const Policy& policy) {
  if (demand.count() > 1) demand.mode = demand.mode.value_or(Mode::kIsolated);
  demand.gpu_count.reset();
  demand.gpus = {gpu_state.gpu.text};
  const auto suffices = [&](const Tenants& chosen) {
    return plan_without(among(gone + chosen), demand, {&gpu_state, 1}, policy).has_value();
  };

  const Yielders here({&gpu_state, 1}, demand, policy);
  const auto with_all_idle = [&](const Tenants& busy) { return suffices(here.idle + busy); };
  if (!with_all_idle(here.busy)) return std::nullopt;
  const Tenants largest = first_that_suffice(here.busy, with_all_idle);
  return here.completed(
      search_for_fewest(here.busy, largest.size(), with_all_idle).value_or(largest), suffices);
}

// Lower is better.
auto harm_of(const Tenants& victims) {
  int busy = 0;
  Priority highest = Priority::kLow;
  Milliseconds least_idle = Milliseconds::max();
  for (const Tenant& victim : victims) {
    if (victim.suspending.idle) {
      least_idle = std::min(least_idle, *victim.suspending.idle);
    } else {
      ++busy;
      highest = std::max(highest, victim.priority);
    }
  }
  return std::tuple(busy, highest, -least_idle, victims.size());
}

}  // namespace

std::optional<Eviction> make_way(const Demand& demand, std::span<const GpuState> gpu_states,
                                 const Policy& policy) {
  // Most requests that wait get no further than one of these two.
  const auto yields = [&](const Tenant& tenant) { return yields_to(tenant, demand, policy); };
  const auto could_make_room = [&](const GpuState& gpu_state) {
    return std::ranges::any_of(gpu_state.tenants, [&](const Tenant& tenant) {
      return tenant.suspending.is_under_way || yields(tenant);
    });
  };
  if (std::ranges::none_of(gpu_states, could_make_room) ||
      !plan_without(yields, demand, gpu_states, policy)) {
    return std::nullopt;
  }

  const auto suffices = [&](const Tenants& chosen) {
    return plan_without(among(chosen), demand, gpu_states, policy).has_value();
  };
  Tenants victims;  // from the cheapest GPU, and then the next
  while (!suffices(victims)) {
    std::optional<Tenants> best;
    for (const GpuState* gpu_state : select_gpus(demand, gpu_states)) {
      std::optional<Tenants> more = victims_on(*gpu_state, victims, demand, policy);
      if (more && !more->empty() && (!best || harm_of(*more) < harm_of(*best))) best = more;
    }
    if (!best) return std::nullopt;
    victims = victims + *best;
  }
  victims = first_that_suffice(victims, suffices);
  // A job on several GPUs makes room on all of them, which no GPU's own choice allows for.
  if (const int busy = std::get<0>(harm_of(victims)); busy > 1 && demand.count() > 1) {
    const Yielders all(gpu_states, demand, policy);
    const auto with_all_idle = [&](const Tenants& chosen) { return suffices(all.idle + chosen); };
    if (const auto fewer = search_for_fewest(all.busy, busy - 1, with_all_idle)) {
      victims = all.completed(*fewer, suffices);
    }
  }

  std::optional<Plan> plan = plan_without(among(victims), demand, gpu_states, policy);
  if (!plan) return std::nullopt;
  Eviction eviction{std::move(*plan)};
  for (const Tenant& victim : victims) {
    eviction.victims.push_back({victim.id, victim.suspending.idle.has_value()});
  }
  return eviction;
}

}  // namespace gpuslice
