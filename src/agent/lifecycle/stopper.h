// The stops that are under way. They need no caller: a call, an escape and an agent that finds a
// stop unfinished all start one here.
#pragma once

#include <map>
#include <set>

#include "agent/configurator.h"
#include "agent/lifecycle/running_slices.h"
#include "agent/lifecycle/stop.h"

namespace gpuslice {

class Stopper {
 public:
  // Its notes are for the user to read.
  using OnStopped = std::function<void(const Failure&, const std::vector<std::string>& notes)>;

  Stopper(Loop& loop, RunningSlices& slices, Enforcer& enforcer, const Configurator& config,
          Callback wake);

  // Ends all of the job's processes, or joins a stop that is doing so. If that has a longer
  // grace, this one's applies.
  void stop(RunningSlice& running, OnStopped done = {}, const protocol::StopTerms& terms = {});
  // In each round: finishes the last agent's stops, ends jobs whose time is up, and deals with
  // escapes.
  void maintain();
  // For a slice that is being freed.
  void stop_what_it_left(const RunningSlice& running);

  bool is_idle() const { return under_way_.empty(); }

 private:
  StopOrder order_for(RunningSlice& running, const protocol::StopTerms& terms);
  void enforce_run_time(RunningSlice& running);
  void deal_with(RunningSlice& running, const Escape& escape);

  Loop& loop_;
  RunningSlices& slices_;
  Enforcer& enforcer_;
  const Configurator& config_;
  Callback wake_;
  std::map<SliceId, std::vector<OnStopped>> under_way_;
  std::set<Process> escapes_handled_;
};

}  // namespace gpuslice
