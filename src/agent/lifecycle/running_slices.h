#pragma once

#include <list>
#include <map>

#include "agent/admit/users.h"
#include "agent/lifecycle/running_slice.h"

namespace gpuslice {

// Every slice that is granted, oldest first.
class RunningSlices {
 public:
  // Adopts the slices of the last agent.
  RunningSlices(const StateDirectory& state, EventLoop& loop, EventLoop::Callback on_exit);

  // Gives the slice its id and its directory.
  RunningSlice& add(Slice slice);
  // Frees the slices whose time has come, after showing each to `on_free`.
  void free_finished(const std::function<void(RunningSlice&)>& on_free);

  RunningSlice* find(SliceId id);
  RunningSlice* named(const std::string& name);
  RunningSlice* keyed(const std::string& key, bool lease);
  RunningSlice* led_by(const Process& process);
  RunningSlice* in_directory(const std::string& directory);
  Holdings holdings_of(uid_t uid) const;
  SliceId newest_id() const { return newest_id_; }

  bool empty() const { return jobs_.empty(); }
  std::size_t size() const { return jobs_.size(); }
  auto begin() { return jobs_.begin(); }
  auto end() { return jobs_.end(); }

 private:
  void adopt(Slice slice);
  RunningSlice& enter(Slice slice, RunningSlice::Origin origin);
  template <typename Predicate>
  RunningSlice* first_where(Predicate matches);

  const StateDirectory& state_;
  EventLoop& loop_;
  EventLoop::Callback on_exit_;
  std::list<RunningSlice> jobs_;
  // Every request is looked up in these. A slice never changes its name or its leader.
  std::multimap<std::string, RunningSlice*> by_name_;
  std::multimap<Process, RunningSlice*> by_leader_;
  SliceId newest_id_ = 0;
};

}  // namespace gpuslice
