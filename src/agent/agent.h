// gpusliced: owns the node's GPUs, slices, queue and MPS daemons.
//
// Events do not act; they wake the agent. Each round then looks at everything afresh: survey the
// GPUs, free what has ended, grant what fits, tend MPS. So no order of events needs a case of its
// own, and an agent that starts after a crash does nothing special.
#pragma once

#include "agent/admit/admission.h"
#include "agent/configurator.h"
#include "agent/lifecycle/history.h"
#include "agent/lifecycle/stop.h"
#include "agent/observe/survey.h"

namespace gpuslice {

struct AgentOptions {
  StateDirectory state;
  std::optional<std::string> config_file;
  bool on_demand = false;      // It exits when idle, and makes way for any other.
  bool for_all_users = false;  // a system agent
  std::size_t descriptors = 0;
};

class Agent {
 public:
  // Listens once it returns. The caller holds the state directory's lock.
  explicit Agent(AgentOptions options);

  // Background threads may outlive this, so the process must then end without destroying the Agent.
  void run();

 private:
  struct PendingResize {
    CallerPtr caller;
    protocol::Resize call;
    Deadline patience{7s};  // for memory to drain
  };

  void wake();
  void look_soon();  // A question needs only the first half of a round.
  void look();
  void act();

  void on_freed(RunningSlice& job);
  void deal_with_escapes();
  void plan_idle_exit();
  void keep_socket();
  void shut_down();
  bool is_idle() const;

  // In calls.cc.
  void dispatch(const CallerPtr& caller, const protocol::Call& call);
  void after_survey(const CallerPtr& caller, EventLoop::Callback answer);
  void serve(const CallerPtr& caller, const protocol::Acquire& call);
  void serve(const CallerPtr& caller, const protocol::Lookup& call);
  void serve(const CallerPtr& caller, const protocol::Release& call);
  void serve(const CallerPtr& caller, const protocol::Relabel& call);
  void serve(const CallerPtr& caller, const protocol::Stop& call);
  void serve(const CallerPtr& caller, const protocol::Resize& call);
  void serve(const CallerPtr& caller, const protocol::Query& call);
  void serve(const CallerPtr& caller, const protocol::AskConfiguration& call);
  void serve(const CallerPtr& caller, const protocol::Retire& call);
  void resize_next(std::span<const GpuState> gpu_states);
  bool try_resize(const PendingResize& pending, std::span<const GpuState> gpu_states);
  RunningSlice& owned_job(const Caller& caller, const std::string& name);
  void reply_when_freed(const CallerPtr& caller, SliceId id, const protocol::Reply& freed,
                        const protocol::Reply& kept);
  void reply_to_stop(const CallerPtr& caller, const StopOrder& order, bool had_to_kill);
  void later(Milliseconds delay, EventLoop::Callback callback);

  const AgentOptions options_;
  const std::optional<FileIdentity> directory_ = identity_of(options_.state.path());
  EventLoop loop_;
  Configurator config_;
  MonitoredGpus& gpus_;
  RunningSlices jobs_;
  MpsPool mps_;
  Survey survey_;
  History history_;
  Admission admission_;
  Server server_;

  bool look_is_due_ = false;
  bool must_act_ = false;
  bool wants_utilization_ = false;
  std::vector<EventLoop::Callback> awaiting_survey_;
  std::vector<PendingResize> resizes_;
  std::map<SliceId, std::vector<CallerPtr>> stoppers_;
  bool shutting_down_ = false;
  bool restarting_ = false;
  std::set<Process> escapes_handled_;
  std::vector<Watch> signals_;
  Watch next_round_;
  Watch resize_timer_;
  Watch exit_timer_;
  Watch socket_timer_;
};

}  // namespace gpuslice
