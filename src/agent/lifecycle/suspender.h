// Takes jobs off their GPUs and brings them back, by orders that their own processes carry out.
//
//     running -> suspending -> suspended -> resuming -> running
//                    '------ if any process cannot go ----^
//
// The state is in the slice's record, and the order and its answers are in its ledger. Each round
// takes the next step from those alone, so a new agent goes on where the last one stopped.
#pragma once

#include <map>

#include "agent/lifecycle/running_slices.h"
#include "agent/observe/host_memory.h"
#include "agent/serve/caller.h"

namespace gpuslice {

class Suspender {
 public:
  using OnSuspended = std::function<void(const RunningSlice&)>;

  Suspender(Loop& loop, RunningSlices& slices, MeasureHost measure_host, OnSuspended on_suspended,
            Callback wake);

  // A person's calls. The caller is answered when the job has got there, or cannot.
  void suspend(RunningSlice& running, const CallerPtr& caller);
  void resume(RunningSlice& running, std::optional<Milliseconds> wait, const CallerPtr& caller);

  // For admission. The first two throw unless the intent has been stored.
  void evict(const std::vector<Victim>& victims, const std::string& for_whom);
  void admit(RunningSlice& running, const Plan& plan);
  bool wants_room(const RunningSlice& running) const;
  // Why it has none yet. `is_blocked` is false if room has been found, and is being got ready.
  void note_waiting(RunningSlice& running, const std::string& reason, bool is_blocked);

  // A round: before the survey, before the GPUs' states are worked out, and after the pass over the
  // requests.
  void begin_round();
  void take_answers();
  void bring_back(std::span<const GpuState> gpu_states, bool is_room_wanted);

  // What keeps a job from running, in words.
  std::optional<std::string> what_keeps(const RunningSlice& running) const;

 private:
  struct Resumer {
    CallerPtr caller;
    std::optional<Milliseconds> wait;
    Moment give_up_at;
    std::string told;
  };
  // What is known of a slice that is not simply running, beyond its record.
  struct Move {
    Moment step_began;
    std::uint64_t party =
        0;  // One request's victims have the same, and leave together or not at all.
    bool is_for_idleness = false;
    bool is_measuring_host = false;
    std::optional<Moment> all_away_at;
    Milliseconds trip{};
    std::string waiting_for;
    std::vector<CallerPtr> suspenders;
    std::vector<Resumer> resumers;
  };

  Move& move_of(const RunningSlice& running);
  void begin(RunningSlice& running, bool until_resumed, const std::string& why);
  void give(RunningSlice& running, ledger::Goal goal);
  void go_on_suspending(RunningSlice& running);
  void await_halt(RunningSlice& running);
  std::vector<RunningSlice*> halting_with(const RunningSlice& running);
  void measure_host(RunningSlice& running, const std::vector<RunningSlice*>& party);
  void leave_if_host_has_room(const std::vector<RunningSlice*>& party,
                              const std::vector<HostRoom>& rooms, Bytes coming);
  Bytes memory_on_its_way() const;
  void await_departure(RunningSlice& running);
  void fail(RunningSlice& running, const Error& why);
  void turn_back(RunningSlice& running, const Error& why);
  void restore_if_there_is_room(RunningSlice& running, std::span<const GpuState> gpu_states);
  void await_return(RunningSlice& running);
  void forget_the_ended();

  Loop& loop_;
  RunningSlices& slices_;
  MeasureHost measure_host_;
  OnSuspended on_suspended_;
  Callback wake_;
  std::map<SliceId, Move> moves_;
  std::uint64_t parties_ = 0;
  Watch poll_timer_;
  Watch idle_timer_;
};

}  // namespace gpuslice
