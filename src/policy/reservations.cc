#include "policy/reservations.h"

#include "policy/offer.h"
#include "policy/selection.h"
#include "policy/sharing.h"
#include "policy/time_shares.h"

namespace gpuslice {
namespace {

Mode mode_of(const Waiter& waiter) { return waiter.demand.mode.value_or(Mode::kIsolated); }

// Whether it is only our slices that are in the waiter's way.
bool would_fit_if_empty(const Waiter& waiter, GpuState gpu_state) {
  gpu_state.tenants.clear();
  gpu_state.reservation.reset();
  return std::holds_alternative<Offer>(
      make_offer(waiter.demand, mode_of(waiter), gpu_state, waiter.policy));
}

bool could_use(const Waiter& waiter, const GpuState& gpu_state,
               std::span<const GpuState> gpu_states) {
  std::vector<const GpuState*> selected;
  try {
    selected = select_gpus(waiter.demand, gpu_states);
  } catch (const Error&) {
    return false;  // It waits for a GPU that is missing, and until then has no use for the rest.
  }
  return std::count(selected.begin(), selected.end(), &gpu_state) > 0 &&
         would_fit_if_empty(waiter, gpu_state);
}

// Whether the waiter is a sleeper that has only other sleepers in its way, whose turns will end.
bool waits_only_for_turns(const Waiter& waiter, GpuState gpu_state) {
  std::erase_if(gpu_state.tenants, [&](const Tenant& tenant) {
    const Tenant::Suspending& can = tenant.suspending;
    return can.is_under_way || (can.takes_turns && tenant.priority <= waiter.demand.priority);
  });
  gpu_state.reservation.reset();
  return waiter.policy.is_waking && std::holds_alternative<Offer>(make_offer(
                                        waiter.demand, mode_of(waiter), gpu_state, waiter.policy));
}

Reservation reservation_for(const Waiter& holder, SliceId kept_since, const GpuState& gpu_state) {
  Reservation kept{holder.policy.ticket, holder.name, kept_since};
  kept.priority = holder.demand.priority;
  kept.keeps_out_wakers = waits_only_for_turns(holder, gpu_state);
  // Where the trouble is who is there and not how much they hold, nothing is to spare.
  const auto offer = make_offer(holder.demand, mode_of(holder), gpu_state, holder.policy);
  if (const auto* obstacle = std::get_if<Obstacle>(&offer);
      obstacle != nullptr && obstacle->code == Code::kMps) {
    return kept;
  }
  if (gpu_state.is_exclusive()) return kept;
  if (!gpu_state.tenants.empty() &&
      !may_share(holder.policy.capped, gpu_state.tenants.front().capped)) {
    return kept;
  }
  const Grant wanted = size_on(holder.demand, mode_of(holder), gpu_state, holder.policy);
  if (gpu_state.has(Mode::kOverlap) &&
      breaks_guarantees(wanted.compute, mode_of(holder), gpu_state))
    return kept;
  kept.spare_memory = usable_memory(gpu_state) - wanted.memory;
  kept.spare_compute = kWholeGpu - wanted.compute;
  for (const Tenant& tenant : gpu_state.tenants) {
    if (tenant.arrival() > kept_since) kept.draw_down(tenant);
  }
  return kept;
}

}  // namespace

void Reservations::note_departure(const GpuUuid& gpu, SliceId newest) {
  const auto hold = holds_.find(gpu);
  if (hold != holds_.end() && !hold->second.kept_since) hold->second.kept_since = newest;
}

std::vector<KeptRoom> Reservations::kept() const {
  std::vector<KeptRoom> all;
  all.reserve(holds_.size());
  for (const auto& [gpu, hold] : holds_) {
    all.push_back({gpu, hold.holder.policy.ticket, hold.kept_since});
  }
  return all;
}

void Reservations::restore(const KeptRoom& room, Waiter holder) {
  last_turn_[holder.policy.uid] = ++turns_;
  holds_[room.gpu] = {std::move(holder), turns_, room.since};
}

void Reservations::reserve(std::span<GpuState> gpu_states) const {
  for (const auto& [gpu, hold] : holds_) {
    GpuState& gpu_state = state_of(gpu, gpu_states);
    if (hold.kept_since)
      gpu_state.reservation = reservation_for(hold.holder, *hold.kept_since, gpu_state);
  }
}

bool Reservations::assign(std::vector<Waiter> waiters, std::span<const GpuState> gpu_states) {
  const auto precedence = [&](const Waiter& waiter) {
    return std::tuple(-static_cast<int>(waiter.demand.priority), last_turn_[waiter.policy.uid],
                      waiter.policy.ticket);
  };
  std::sort(waiters.begin(), waiters.end(),
            [&](const Waiter& a, const Waiter& b) { return precedence(a) < precedence(b); });
  bool let_go = false;
  for (const GpuState& gpu_state : gpu_states) {
    const auto next = std::find_if(waiters.begin(), waiters.end(), [&](const Waiter& waiter) {
      return could_use(waiter, gpu_state, gpu_states);
    });
    std::optional<SliceId> inherited;
    if (const auto hold = holds_.find(gpu_state.gpu); hold != holds_.end()) {
      const auto still_holds = [&](const Waiter& waiter) {
        return waiter.policy.ticket == hold->second.holder.policy.ticket &&
               could_use(waiter, gpu_state, gpu_states);
      };
      if (std::any_of(waiters.begin(), waiters.end(), still_holds)) {
        if (next->demand.priority <= hold->second.holder.demand.priority) continue;
        inherited = hold->second.kept_since;
      }
      let_go = let_go || hold->second.kept_since;
      holds_.erase(hold);
    }
    if (next == waiters.end()) continue;
    last_turn_[next->policy.uid] = ++turns_;
    holds_[gpu_state.gpu] = {*next, turns_, inherited};
  }
  return break_deadlocks(gpu_states) || let_go;
}

// Two requests that each need several GPUs could hold one each, and wait for each other for ever.
// So among such requests, one that comes first takes over each GPU that it could use.
bool Reservations::break_deadlocks(std::span<const GpuState> gpu_states) {
  const auto comes_before = [](const Hold& one, const Hold& other) {
    const Priority priority = one.holder.demand.priority;
    return priority != other.holder.demand.priority ? priority > other.holder.demand.priority
                                                    : one.turn < other.turn;
  };
  bool has_changed = false;
  for (auto& [gpu, hold] : holds_) {
    for (const auto& [other_gpu, other] : holds_) {
      if (!comes_before(other, hold) || hold.holder.demand.count() == 1 ||
          other.holder.demand.count() == 1 ||
          !could_use(other.holder, state_of(gpu, gpu_states), gpu_states)) {
        continue;
      }
      hold = {other.holder, other.turn, hold.kept_since};
      has_changed = true;
    }
  }
  return has_changed;
}

}  // namespace gpuslice
