// gpusliced: owns the node's GPUs, slices, queue and enforcers.
//
// Events do not act; they wake the agent. Each round then looks at everything afresh: survey the
// GPUs, free what has ended, grant what fits, tend the enforcers. So no order of events needs a
// case of its own, an agent that starts after a crash does nothing special, and nor does one whose
// last round failed.
#pragma once

#include "agent/accounts/accounts.h"
#include "agent/admit/admission.h"
#include "agent/enforce/enforcers.h"
#include "agent/lifecycle/history.h"
#include "agent/lifecycle/resizer.h"
#include "agent/lifecycle/stopper.h"
#include "agent/observe/survey.h"
#include "agent/serve/server.h"
#include "agent/state_files.h"

namespace gpuslice {

class Agent {
 public:
  enum class Exit { kForGood, kToRestart };

  // Adopts what the last agent left, and is listening when it returns. It serves for as long as the
  // loop runs. `lock` is the state directory's.
  Agent(AgentOptions options, Fd lock, Loop& loop, DeviceSource& devices,
        const std::function<Enforcers::List(const Node&)>& make_enforcers);

  void dispatch(const CallerPtr& caller, const protocol::Call& call);
  void reload() { config_.reload(); }
  // Stops the loop soon. Jobs, and the daemons that they use, are left running for the next agent.
  void shut_down(Exit how);

 private:
  struct Round {
    bool must_act = false;  // Questions need only the survey.
    bool wants_utilization = false;
    std::vector<Completion> questions;
  };

  struct OwnedName {
    uid_t uid;
    std::string name;
  };

  using Answer = std::function<void(const protocol::Reply&)>;  // Only the first call counts.

  void wake();
  void ask_for_round();
  void begin_round();
  void end_round(Round round, const Failure& survey_failure);
  void act();
  void on_freed(RunningSlice& running);
  void on_suspended(const RunningSlice& running);
  void on_fault(const GpuUuid& gpu, const std::string& description);

  void keep_files();
  void restore_files();
  bool is_idle() const;
  void plan_idle_exit();
  void exit();

  // In serve/calls.cc.
  void serve(const CallerPtr& caller, const protocol::Acquire& call);
  void serve(const CallerPtr& caller, const protocol::Lookup& call);
  void serve(const CallerPtr& caller, const protocol::Release& call);
  void serve(const CallerPtr& caller, const protocol::Relabel& call);
  void serve(const CallerPtr& caller, const protocol::Stop& call);
  void serve(const CallerPtr& caller, const protocol::Resize& call);
  void serve(const CallerPtr& caller, const protocol::Suspend& call);
  void serve(const CallerPtr& caller, const protocol::Resume& call);
  void serve(const CallerPtr& caller, const protocol::Query& call);
  void serve(const CallerPtr& caller, const protocol::AskConfiguration& call);
  void serve(const CallerPtr& caller, const protocol::Retire& call);
  void serve(const CallerPtr& caller, const protocol::SetDrained& call);
  void serve(const CallerPtr& caller, const protocol::AskUsage& call);
  // Both throw unless the caller may act on that user's jobs.
  OwnedName resolve(const Caller& caller, const std::string& text);
  void reply_when_in_force(const CallerPtr& caller, SliceId id, Occasion::Kind kind,
                           const protocol::Reply& reply);
  RunningSlice& owned_slice(const Caller& caller, const std::string& name);
  void stop(const Caller& caller, RunningSlice& running, const protocol::StopTerms& terms,
            const Answer& answer);
  void stop_all(const CallerPtr& caller, const protocol::StopTerms& terms);
  void reply_when_freed(const Answer& answer, SliceId id, const protocol::Reply& freed,
                        const protocol::Reply& kept);
  void reply_to_stop(const Answer& answer, const Slice& slice, protocol::Done done);

  const AgentOptions options_;
  Loop& loop_;
  const Callback wake_ = [this] { wake(); };

  Round next_;
  bool round_is_due_ = false;
  bool is_in_round_ = false;
  std::vector<Callback> after_resuming_;
  Failure round_failure_;  // of the last round
  std::string files_problem_;
  std::optional<Exit> exit_;
  Watch regular_round_;
  Watch files_timer_;
  Watch exit_timer_;

  StateFiles files_;
  Configurator config_;
  Awaited awaited_{loop_};
  UserNames names_{loop_, awaited_, wake_};
  Limits limits_{config_, names_};
  MonitoredGpus gpus_;
  Enforcers enforcers_;
  RunningSlices slices_{{options_.state, loop_, enforcers_, wake_}};
  const Node node_{options_, loop_, gpus_, slices_, wake_};
  Drains drains_{options_.lasting_directory, config_};
  Survey survey_{loop_, awaited_, gpus_, slices_, enforcers_, drains_, names_, wake_};
  History history_{options_.state.history()};
  Accounts accounts_{node_, config_, names_, history_};
  Suspender suspender_{loop_, slices_, options_.measure_host,
                       std::bind_front(&Agent::on_suspended, this), wake_};
  Admission admission_{node_, enforcers_, config_, limits_, names_, suspender_};
  Stopper stopper_{loop_, slices_, enforcers_, config_, wake_};
  Resizer resizer_{loop_, slices_, limits_, wake_};
  Server server_;
};

}  // namespace gpuslice
