#include "policy/reservations.h"

#include "policy/offer.h"
#include "policy/selection.h"

namespace gpuslice {
namespace {

Mode mode_of(const Waiter& waiter) { return waiter.demand.mode.value_or(Mode::kIsolated); }

// Whether it is only our slices that are in the waiter's way.
bool would_fit_if_empty(const Waiter& waiter, Room room) {
  room.tenants.clear();
  room.reservation.reset();
  return std::holds_alternative<Offer>(
      make_offer(waiter.demand, mode_of(waiter), room, waiter.policy));
}

bool could_use(const Waiter& waiter, const Room& room, std::span<const Room> rooms) {
  const std::vector<const Room*> selected = select_gpus(waiter.demand, rooms);
  return std::count(selected.begin(), selected.end(), &room) > 0 &&
         would_fit_if_empty(waiter, room);
}

Reservation reservation_for(const Waiter& holder, SliceId kept_since, const Room& room) {
  Reservation kept{holder.policy.ticket, holder.name, kept_since};
  // Where the trouble is who is there and not how much they hold, nothing is to spare.
  const auto offer = make_offer(holder.demand, mode_of(holder), room, holder.policy);
  if (const auto* obstacle = std::get_if<Obstacle>(&offer);
      obstacle != nullptr && obstacle->code == Code::kMps) {
    return kept;
  }
  if (room.is_exclusive()) return kept;
  const Grant wanted = size_on(holder.demand, mode_of(holder), room, holder.policy);
  kept.spare_memory = usable_memory(room) - wanted.memory;
  kept.spare_compute = kWholeGpu - wanted.compute;
  for (const Tenant& tenant : room.tenants) {
    if (tenant.id > kept_since) kept.draw_down(tenant);
  }
  return kept;
}

}  // namespace

void Claims::note_departure(const GpuUuid& gpu, SliceId newest) {
  const auto claim = claims_.find(gpu);
  if (claim != claims_.end() && !claim->second.kept_since) claim->second.kept_since = newest;
}

void Claims::reserve(std::span<Room> rooms) const {
  for (const auto& [gpu, claim] : claims_) {
    Room& room = room_of(gpu, rooms);
    if (claim.kept_since) room.reservation = reservation_for(claim.holder, *claim.kept_since, room);
  }
}

bool Claims::assign(std::vector<Waiter> waiters, std::span<const Room> rooms) {
  const auto precedence = [&](const Waiter& waiter) {
    return std::pair(last_turn_[waiter.policy.uid], waiter.policy.ticket);
  };
  std::sort(waiters.begin(), waiters.end(),
            [&](const Waiter& a, const Waiter& b) { return precedence(a) < precedence(b); });
  bool let_go = false;
  for (const Room& room : rooms) {
    if (const auto claim = claims_.find(room.gpu); claim != claims_.end()) {
      const auto still_holds = [&](const Waiter& waiter) {
        return waiter.policy.ticket == claim->second.holder.policy.ticket &&
               could_use(waiter, room, rooms);
      };
      if (std::any_of(waiters.begin(), waiters.end(), still_holds)) continue;
      let_go = let_go || claim->second.kept_since;
      claims_.erase(claim);
    }
    const auto next = std::find_if(waiters.begin(), waiters.end(), [&](const Waiter& waiter) {
      return could_use(waiter, room, rooms);
    });
    if (next == waiters.end()) continue;
    claims_[room.gpu] = {*next};
    last_turn_[next->policy.uid] = ++turns_;
  }
  return let_go;
}

}  // namespace gpuslice
