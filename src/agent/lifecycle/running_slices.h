#pragma once

#include <list>
#include <map>

#include "agent/lifecycle/running_slice.h"
#include "agent/lifecycle/vacancies.h"
#include "policy/user_limits.h"

namespace gpuslice {

// Every slice that is granted, oldest first.
class RunningSlices {
 public:
  explicit RunningSlices(RunningSlice::Context context) : context_(std::move(context)) {}

  // Takes over the slices of the last agent. It throws rather than overlook one.
  void adopt();
  // Gives the slice its id and its directory, and puts it in force. If it throws, nothing is left.
  RunningSlice& add(Slice slice);
  void restore();

  // Before the GPUs are read: the reading then shows all that these jobs have left to drain.
  void close_ended();
  // After they are read. Each slice is shown to `on_free` first.
  void free_finished(const std::function<void(RunningSlice&)>& on_free);
  std::vector<SliceId> leaving() const;  // finished, but not yet let go

  RunningSlice* find(SliceId id);
  // A name is one user's. Only those of schedulers' slices are unique on the machine.
  RunningSlice* named(const std::string& name, uid_t uid);
  std::vector<RunningSlice*> all_named(const std::string& name);
  RunningSlice* keyed(const std::string& key, bool lease);
  RunningSlice* led_by(const Process& process);
  // With the user's vacancies, but for the one that a job named `successor` would fill.
  Holdings holdings_of(uid_t uid, const std::string& successor = {}) const;
  Vacancies& vacancies() { return vacancies_; }
  SliceId newest_id() const { return newest_id_; }
  SliceId next_id() { return ++newest_id_; }  // for an arrival that is not a new slice

  bool empty() const { return all_.empty() && vacancies_.empty(); }
  std::size_t size() const { return all_.size(); }
  auto begin() { return all_.begin(); }
  auto end() { return all_.end(); }

 private:
  void adopt(protocol::SliceRecord record);
  RunningSlice& enter(protocol::SliceRecord record, RunningSlice::Origin origin);
  void let_go(RunningSlice& running);
  template <typename Predicate>
  RunningSlice* first_where(Predicate matches);

  const RunningSlice::Context context_;
  std::list<RunningSlice> all_;
  // Every request is looked up in these. A slice never changes its name or its leader.
  std::multimap<std::string, RunningSlice*> by_name_;
  std::multimap<Process, RunningSlice*> by_leader_;
  SliceId newest_id_ = 0;
  Vacancies vacancies_{context_.state.vacancies(), context_.loop};
};

}  // namespace gpuslice
