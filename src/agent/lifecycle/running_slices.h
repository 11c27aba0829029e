#pragma once

#include <list>
#include <map>

#include "agent/admit/users.h"
#include "agent/lifecycle/running_slice.h"

namespace gpuslice {

// Every slice that is granted, oldest first.
class Jobs {
 public:
  // Adopts the slices of the last agent.
  Jobs(const StateDirectory& state, EventLoop& loop, EventLoop::Callback on_exit);

  // Gives the slice its id and its directory.
  Job& add(Slice slice);
  // Frees the slices whose time has come, after showing each to `on_free`.
  void free_finished(const std::function<void(Job&)>& on_free);

  Job* find(SliceId id);
  Job* named(const std::string& name);
  Job* keyed(const std::string& key, bool lease);
  Job* led_by(const Process& process);
  Job* in_directory(const std::string& directory);
  Holdings holdings_of(uid_t uid) const;
  SliceId newest_id() const { return newest_id_; }

  bool empty() const { return jobs_.empty(); }
  std::size_t size() const { return jobs_.size(); }
  auto begin() { return jobs_.begin(); }
  auto end() { return jobs_.end(); }

 private:
  void adopt(Slice slice);
  Job& enter(Slice slice, Job::Origin origin);
  template <typename Predicate>
  Job* first_where(Predicate matches);

  const StateDirectory& state_;
  EventLoop& loop_;
  EventLoop::Callback on_exit_;
  std::list<Job> jobs_;
  // Every request is looked up in these. A slice never changes its name or its leader.
  std::multimap<std::string, Job*> by_name_;
  std::multimap<Process, Job*> by_leader_;
  SliceId newest_id_ = 0;
};

}  // namespace gpuslice
