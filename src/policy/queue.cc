#include "policy/queue.h"

namespace gpuslice {

void Queue::add(Ticket ticket, uid_t uid, const Demand& demand) {
  User& user = users_[uid];
  if (user.kinds.empty()) turns_.push_back(uid);
  const Kind kind = user.kinds.try_emplace(demand).first;
  std::set<Ticket>& heads = user.heads[demand.priority];
  if (!kind->second.empty()) heads.erase(*kind->second.begin());
  kind->second.insert(ticket);
  heads.insert(*kind->second.begin());
  entries_[ticket] = {uid, kind};
}

void Queue::remove(Ticket ticket, bool served) {
  const auto node = entries_.extract(ticket);
  if (!node) return;
  const auto [uid, kind] = node.mapped();
  User& user = users_.at(uid);

  std::set<Ticket>& heads = user.heads[kind->first.priority];
  heads.erase(ticket);
  kind->second.erase(ticket);
  if (kind->second.empty()) {
    user.kinds.erase(kind);
  } else {
    heads.insert(*kind->second.begin());
  }
  if (user.kinds.empty()) {
    users_.erase(uid);
    turns_.remove(uid);
  } else if (served) {
    turns_.remove(uid);
    turns_.push_back(uid);
  }
}

void Queue::order_turns(const std::list<uid_t>& order) {
  std::list<uid_t> ordered;
  for (const uid_t uid : order) {
    if (turns_.remove(uid) > 0) ordered.push_back(uid);
  }
  turns_.splice(turns_.begin(), ordered);
}

std::optional<Ticket> Queue::oldest_like(uid_t uid, const Demand& demand) const {
  const auto user = users_.find(uid);
  if (user == users_.end()) return std::nullopt;
  const auto kind = user->second.kinds.find(demand);
  if (kind == user->second.kinds.end()) return std::nullopt;
  return *kind->second.begin();
}

void Queue::pass(Priority priority, const std::function<Verdict(Ticket)>& try_one) {
  std::map<uid_t, std::set<Ticket>> untried;
  for (auto& [uid, user] : users_) {
    const std::set<Ticket>& heads = user.heads[priority];
    const auto count = static_cast<std::ptrdiff_t>(std::min(kLookAhead, heads.size()));
    untried[uid].insert(heads.begin(), std::next(heads.begin(), count));
  }
  // The turn is looked up afresh each time, since serving a request moves its user back.
  for (;;) {
    const auto turn = std::find_if(turns_.begin(), turns_.end(),
                                   [&](uid_t uid) { return !untried[uid].empty(); });
    if (turn == turns_.end()) return;
    std::set<Ticket>& tickets = untried[*turn];
    const Ticket ticket = tickets.extract(tickets.begin()).value();
    const std::set<Ticket>& alike = entries_.at(ticket).kind->second;
    const auto next = alike.upper_bound(ticket);
    const std::optional<Ticket> follower =
        next == alike.end() ? std::nullopt : std::optional(*next);
    if (try_one(ticket) == Verdict::kTryNext && follower) tickets.insert(*follower);
  }
}

}  // namespace gpuslice
