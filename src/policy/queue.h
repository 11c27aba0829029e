// The order in which queued requests are tried, within a priority. Users take turns: one who is
// served goes to the back. Each user's requests are tried oldest first, and any that fits may
// start.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <set>

#include "policy/gpu_state.h"

namespace gpuslice {

class Queue {
 public:
  // How many different demands of one user are tried in a pass, so that its cost has a bound.
  static constexpr std::size_t kLookAhead = 64;

  enum class Verdict {
    kTryNext,  // it has been dealt with, so the next of its kind may fit too
    kBlocked,  // the rest of its kind need not be tried
  };

  void add(Ticket ticket, uid_t uid, const Demand& demand);
  void remove(Ticket ticket, bool served);

  const std::list<uid_t>& turns() const { return turns_; }
  void order_turns(const std::list<uid_t>& order);  // Users that it leaves out come last.

  std::size_t size() const { return entries_.size(); }
  std::optional<Ticket> oldest_like(uid_t uid, const Demand& demand) const;

  // Offers the requests of that priority to `try_one` in fair order. It may remove the one that it
  // is given.
  void pass(Priority priority, const std::function<Verdict(Ticket)>& try_one);

 private:
  using Kind = std::map<Demand, std::set<Ticket>>::iterator;
  struct User {
    std::map<Demand, std::set<Ticket>> kinds;
    std::map<Priority, std::set<Ticket>> heads;  // the oldest of each kind
  };
  struct Entry {
    uid_t uid;
    Kind kind;
  };

  std::map<Ticket, Entry> entries_;
  std::map<uid_t, User> users_;
  std::list<uid_t> turns_;
};

}  // namespace gpuslice
