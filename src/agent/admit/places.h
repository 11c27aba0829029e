// The places in the queue, kept on disk so that a restart of the agent does not change them.
#pragma once

#include <list>
#include <map>

#include "agent/journal.h"
#include "agent/loop.h"
#include "protocol/records.h"

namespace gpuslice {

class Places {
 public:
  using Place = protocol::QueueRecord::Place;

  // Clients that have lost their agent try again five times a second.
  static constexpr Milliseconds kTimeToReturn = 2s;

  // Reads what the last agent left.
  Places(std::string path, Loop& loop);

  // Whether some of the last agent's callers may still be on their way back. It ends when all have
  // come, or none has for kTimeToReturn.
  bool awaits_callers() const { return !absent_.empty() && !loop_.has_reached(give_up_at_); }
  Moment give_up_at() const { return give_up_at_; }
  // After that. One who comes even later still gets its ticket back.
  void stop_waiting();
  std::optional<Place> reclaim(uid_t uid, const std::string& key);
  Ticket last_ticket() const { return last_ticket_; }

  void join(const Place& place);  // It may have been reclaimed.
  void leave(Ticket ticket, bool served);
  void keep(std::vector<KeptRoom> kept);
  void restore() { journal_.restore(); }

  const std::list<uid_t>& turns() const { return turns_; }
  const std::vector<KeptRoom>& kept() const { return kept_; }

 private:
  void take_in(const protocol::QueueRecord& record);
  void write(protocol::QueueRecord record);
  std::string whole() const;

  Loop& loop_;
  std::map<Ticket, Place> places_;
  Ticket last_ticket_ = 0;
  std::map<uid_t, std::size_t> counts_;
  std::list<uid_t> turns_;
  std::vector<KeptRoom> kept_;
  std::multimap<std::pair<uid_t, std::string>, Place> absent_;
  Moment give_up_at_;
  Journal journal_;
};

}  // namespace gpuslice
