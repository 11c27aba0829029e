// The agent's MPS daemons: at most one on each GPU.
//
// A daemon's life runs one way: starting, running, stopping, gone. Recovery is a stop, after which
// the jobs that remain, or the configuration, call for a new daemon in the same directory.
#pragma once

#include <list>
#include <map>

#include "agent/enforce/mps/drain.h"
#include "agent/enforce/mps/steps.h"
#include "agent/lifecycle/running_slices.h"
#include "agent/observe/monitored_gpu.h"
#include "mps/keeper.h"

namespace gpuslice {

// What the pool does to the world outside the agent. The last four block.
struct DaemonSteps {
  std::function<nvidia::Gpu(const GpuUuid&)> handle_of;
  Callback require_programs = mps::require_programs;
  std::function<Drain(const mps::Daemon&, const std::string& slice_name)> drain = drain_through;
  std::function<bool(const ManagedDaemon&)> seems_disturbed = &ManagedDaemon::seems_disturbed;
  std::function<void(ManagedDaemon&, bool with_client)> bring_up = &ManagedDaemon::bring_up;
  std::function<void(ManagedDaemon&)> prove = &ManagedDaemon::prove;
  std::function<void(ManagedDaemon&)> check = &ManagedDaemon::check;
  std::function<void(ManagedDaemon&)> tear_down = &ManagedDaemon::tear_down;
};

class MpsPool final : public Enforcer {
 public:
  // Adopts the daemons of the last agent.
  MpsPool(const Node& node, DaemonSteps steps);

  void catch_up() override;
  Footprint footprint_on(const GpuUuid& gpu) const override;
  void describe(const Device& device, GpuState& gpu_state) const override;
  // Checks health, restarts what is needed and stops what is idle.
  void maintain(GpuStates gpu_states) override;
  void report(const GpuState& gpu_state, GpuStatus& status) const override;
  void restore() override;

  // A plan needs MPS either running for it, or out of its way.
  std::optional<std::string> prepare(const Plan& plan, const Credentials& owner,
                                     const Policy& policy, GpuStates gpu_states) override;
  void complete(Slice& slice) const override;
  // Meanwhile the daemon may turn clients away and still be well.
  Drain drain_for(const Slice& slice, Milliseconds how_long) override;
  // Takes in what the job has reported of MPS, before its ledger goes.
  void release(RunningSlice& running) override;

  // Every daemon must answer again before the settings count as applied.
  void configure(const Config& config) override;
  std::vector<std::string> unapplied(GpuStates gpu_states) const override;
  // A GPU whose daemon cannot start takes no MPS jobs, so it need not hold back those that can.
  bool has_applied(GpuStates gpu_states) const override;
  bool is_applying() const override;

  bool is_idle() const override { return groups_.empty(); }
  // Stops the daemons that have no jobs, and starts no more.
  void wind_down() override { winding_down_ = true; }
  bool has_wound_down() const override;

 private:
  enum class State { kStarting, kRunning, kStopping };

  struct Group {
    ManagedDaemon managed;
    std::vector<GpuUuid> gpus;  // sorted, and without any that this agent has not found
    State state = State::kStarting;
    bool working = false;  // A step is running in the background.
    int verified_generation = -1;
    int doubts = 0;  // jobs that have left since the last check began, and may have wedged it
    bool is_disturbed = false;  // as this round began
    Moment next_step;
    Moment ignore_reports_until;
    std::map<SliceId, std::string> reports;  // by jobs that were turned away, not yet weighed
    Moment running_since;
    Moment needed_at;
  };

  struct Trouble {
    std::string problem;
    bool stuck = false;  // The daemon could not be stopped.
    int setbacks = 0;
    Moment retry_at;
  };

  void locate_gpus(Group& group) const;
  void adopt(protocol::DaemonRecord record);
  bool has_gpu_of(const protocol::DaemonRecord& record) const;
  Group& add(protocol::DaemonRecord record);  // It must have one.
  bool waits_for_memory(const std::vector<GpuUuid>& gpus, GpuStates gpu_states);
  void start(const std::vector<GpuUuid>& gpus, const Credentials& owner, GpuStates gpu_states);
  void start_missing(GpuStates gpu_states);
  void tend(Group& group, GpuStates gpu_states);
  void check(Group& group);
  void stop(Group& group);
  void fail(Group& group, const std::string& problem);
  void step(Group& group, const std::function<void(ManagedDaemon&)>& work, Completion done);
  void collect_reports(Group& group);
  void weigh_reports(Group& group, GpuStates gpu_states);

  Group* group_on(const GpuUuid& gpu);
  const Group* group_on(const GpuUuid& gpu) const;
  std::vector<RunningSlice*> jobs_of(const Group& group) const;
  bool is_outdated(const Group& group) const;
  bool suits(const Group& group, const std::vector<GpuUuid>& gpus, const Credentials& owner) const;
  bool awaits_answer(const Group& group) const;
  bool is_needed(const GpuState& gpu_state) const;
  std::string why_unusable(const Device& device) const;
  std::string pipe_directory(std::span<const GpuUuid> sorted_gpus) const;

  const StateDirectory& state_;
  Loop& loop_;
  const MonitoredGpus& gpus_;
  RunningSlices& slices_;
  Callback wake_;
  const DaemonSteps steps_;
  std::vector<Callback> finished_;  // what follows the steps that have ended since the last round
  int gpus_known_ = 0;              // the generation of their list
  MpsSettings settings_;
  int generation_ = 0;
  Moment applying_until_;
  std::set<GpuUuid> spoken_for_;  // by requests that wait, in this round
  Watch next_look_;
  bool winding_down_ = false;
  std::list<Group> groups_;
  std::vector<protocol::DaemonRecord> awaiting_gpus_;  // none of which has been found yet
  std::map<GpuUuid, Trouble> troubles_;
  mutable bool has_programs_ = false;
};

}  // namespace gpuslice
