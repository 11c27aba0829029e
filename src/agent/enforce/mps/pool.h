// The agent's MPS daemons: at most one on each GPU.
//
// A daemon's life runs one way: starting, running, stopping, gone. Recovery is a stop, after which
// the jobs that remain, or the configuration, call for a new daemon in the same directory.
#pragma once

#include <list>
#include <map>

#include "agent/enforce/mps/steps.h"
#include "agent/lifecycle/running_slices.h"
#include "agent/observe/monitored_gpu.h"
#include "config/config.h"
#include "policy/placement.h"

namespace gpuslice {

class MpsPool {
 public:
  // Adopts the daemons of the last agent. `on_change` follows every step that finishes.
  MpsPool(const StateDirectory& state, EventLoop& loop, const MonitoredGpus& gpus,
          RunningSlices& jobs, EventLoop::Callback on_change);

  // Every daemon must answer again before these settings count as applied.
  void configure(const MpsSettings& settings);
  std::vector<std::string> unapplied(std::span<const GpuState> gpu_states) const;
  // A GPU whose daemon cannot start takes no MPS jobs, so it need not hold back those that can.
  bool has_applied(std::span<const GpuState> gpu_states) const;
  bool is_applying() const;  // and will be done in seconds

  // Whether MPS is as a plan needs it: running for it, or out of its way. If not, sets about it.
  bool prepare(const Plan& plan, const Credentials& owner, const Policy& policy,
               std::span<const GpuState> gpu_states);
  // Checks health, restarts what is needed and stops what is idle.
  void maintain(std::span<const GpuState> gpu_states);
  // Takes in what a job has reported of MPS, before its ledger goes.
  void hear_from(RunningSlice& job);
  // For the agent's exit: stops those that have no jobs, and starts no more.
  void wind_down() { winding_down_ = true; }
  bool has_wound_down() const;

  void describe(const nvidia::Gpu& gpu, GpuState& gpu_state) const;
  std::optional<MpsStatus> status(const GpuState& gpu_state) const;
  std::optional<pid_t> server_on(const GpuUuid& gpu) const;  // as NVML lists it
  bool is_in_flux(const GpuUuid& gpu) const;
  bool has_made_exclusive(const GpuUuid& gpu) const;
  bool empty() const { return groups_.empty(); }
  std::string pipe_directory(std::span<const GpuUuid> sorted_gpus) const;

  // The daemon of a job that is to be stopped. Meanwhile it may turn clients away and still be
  // well.
  std::optional<mps::Daemon> lend_for_stop(const Slice& slice, Milliseconds how_long);

 private:
  enum class State { kStarting, kRunning, kStopping };

  struct Group {
    ManagedDaemon managed;
    std::vector<GpuUuid> gpus;  // sorted, and without any that was lost before this agent started
    State state = State::kStarting;
    bool working = false;  // A step is running in the background.
    int verified_generation = -1;
    int doubts = 0;  // jobs that have left since the last check began, and may have wedged it
    Deadline next_step{0ms};
    Deadline ignore_reports{0ms};
    std::map<SliceId, std::string> reports;  // by jobs that were turned away, not yet weighed
    Clock::time_point running_since = Clock::now();
    Clock::time_point needed_at = Clock::now();
  };

  struct Trouble {
    std::string problem;
    bool stuck = false;  // The daemon could not be stopped.
    int setbacks = 0;
    Deadline retry{0ms};
  };

  void adopt(protocol::DaemonRecord record);
  bool has_gpu_of(const protocol::DaemonRecord& record) const;
  Group& add(protocol::DaemonRecord record);  // It must have one.
  void start(const std::vector<GpuUuid>& gpus, const Credentials& owner,
             std::span<const GpuState> gpu_states);
  void start_missing(std::span<const GpuState> gpu_states);
  void tend(Group& group, std::span<const GpuState> gpu_states);
  void check(Group& group);
  void stop(Group& group);
  void fail(Group& group, const std::string& problem);
  void step(Group& group, const std::function<void(ManagedDaemon&)>& work,
            std::function<void(const std::optional<Error>&)> done);
  void collect_reports(Group& group);
  void weigh_reports(Group& group, std::span<const GpuState> gpu_states);

  Group* group_on(const GpuUuid& gpu);
  const Group* group_on(const GpuUuid& gpu) const;
  std::vector<RunningSlice*> jobs_of(const Group& group) const;
  bool is_outdated(const Group& group) const;
  bool awaits_answer(const Group& group) const;
  bool is_needed(const GpuState& gpu_state) const;
  std::string why_unusable(const nvidia::Gpu& gpu) const;

  const StateDirectory& state_;
  EventLoop& loop_;
  const MonitoredGpus& gpus_;
  RunningSlices& jobs_;
  EventLoop::Callback on_change_;
  const int client_limit_;
  MpsSettings settings_;
  int generation_ = 0;
  Deadline applying_{0ms};
  bool winding_down_ = false;
  std::list<Group> groups_;
  std::map<GpuUuid, Trouble> troubles_;
  mutable bool has_programs_ = false;
};

std::vector<GpuUuid> sorted_gpus(const std::vector<Grant>& grants);

}  // namespace gpuslice
