#include "agent/admit/places.h"

#include "protocol/json.h"

namespace gpuslice {

Places::Places(std::string path, Loop& loop)
    : loop_(loop), journal_(std::move(path), [this] { return whole(); }) {
  journal_.replay([this, &boot = boot_id()](std::string_view line) {
    const auto record = protocol::decode<protocol::QueueRecord>(line);
    if (record.boot == boot) take_in(record);
  });
  for (const auto& [ticket, place] : std::map(places_)) {
    if (place.caller && !place.caller->alive()) {
      leave(ticket, false);
    } else {
      absent_.emplace(std::pair(place.uid, place.key), place);
    }
  }
  give_up_at_ = loop_.in(kTimeToReturn);
}

std::optional<Places::Place> Places::reclaim(uid_t uid, const std::string& key) {
  const auto [first, last] = absent_.equal_range({uid, key});
  if (first == last) return std::nullopt;
  if (awaits_callers()) give_up_at_ = loop_.in(kTimeToReturn);
  return absent_.extract(first).mapped();
}

void Places::stop_waiting() {
  give_up_at_ = loop_.now();
  for (const auto& [whose, place] : absent_) {
    if (!place.caller) leave(place.ticket, false);  // The next agent can tell if the rest live.
  }
}

void Places::join(const Place& place) {
  if (!places_.contains(place.ticket)) write({.joined = {place}});
}

void Places::leave(Ticket ticket, bool served) {
  if (places_.contains(ticket)) write({.left = ticket, .served = served});
}

void Places::keep(std::vector<KeptRoom> kept) {
  if (kept != kept_) write({.kept = std::move(kept)});
}

void Places::write(protocol::QueueRecord record) {
  constexpr std::size_t kSpareLines = 100;
  record.boot = boot_id();
  take_in(record);
  journal_.append(protocol::encode(record), places_.size() + kSpareLines);
}

// The users' turns go as in policy/queue.h.
void Places::take_in(const protocol::QueueRecord& record) {
  for (const Place& place : record.joined) {
    last_ticket_ = std::max(last_ticket_, place.ticket);
    if (places_.emplace(place.ticket, place).second && counts_[place.uid]++ == 0) {
      turns_.push_back(place.uid);
    }
  }
  if (const auto left = places_.extract(record.left.value_or(0))) {
    const uid_t uid = left.mapped().uid;
    const bool has_more = --counts_[uid] > 0;
    if (!has_more || record.served) turns_.remove(uid);
    if (has_more && record.served) turns_.push_back(uid);
  }
  if (record.kept) kept_ = *record.kept;
}

std::string Places::whole() const {
  std::map<uid_t, std::vector<Place>> by_user;
  for (const auto& [ticket, place] : places_) by_user[place.uid].push_back(place);
  protocol::QueueRecord record{.boot = boot_id(), .kept = kept_};
  for (const uid_t uid : turns_) std::ranges::move(by_user[uid], std::back_inserter(record.joined));
  return protocol::encode(record);
}

}  // namespace gpuslice
