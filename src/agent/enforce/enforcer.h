// A way of holding slices to their limits. The agent has a fixed list of them, and they add up.
#pragma once

#include <set>
#include <span>

#include "agent/loop.h"
#include "config/config.h"
#include "policy/placement.h"
#include "protocol/status.h"
#include "slices/device.h"

namespace gpuslice {

class MonitoredGpus;
class RunningSlice;
class RunningSlices;
struct AgentOptions;
struct Credentials;

// What the agent lends to its enforcers.
struct Node {
  const AgentOptions& options;
  Loop& loop;
  const MonitoredGpus& gpus;
  RunningSlices& slices;
  Callback wake;  // asks for a round
};

// What an enforcer itself has on a GPU, which the survey must not take for somebody else's.
struct Footprint {
  bool has_server = false;
  std::optional<pid_t> server;  // as NVML lists it, if that is known
  bool in_flux = false;         // Its processes are coming or going, under unknown PIDs.
};

// What to do before a signal that may kill a job's processes. It runs in the background and may
// block, so it must not touch its enforcer. It must call `members`, which finds the processes as
// they are by then.
using Drain =
    std::function<void(const std::function<const std::set<Process>&()>& members, int signal)>;

// Why somebody is about to be told that a slice's limits are in force.
struct Occasion {
  enum class Kind { kGrant, kMemberStarts, kChange };
  Kind kind;
  pid_t caller = 0;
};

// No method blocks. Each has a default that does nothing, or has no objection.
class Enforcer {
 public:
  using GpuStates = std::span<const GpuState>;

  virtual ~Enforcer() = default;

  // A round. What has finished in the background takes effect only in catch_up(), before the GPUs
  // are read, so that an enforcer is never ahead of the figures that the round acts on.
  virtual void catch_up() {}
  virtual Footprint footprint_on(const GpuUuid&) const { return {}; }
  virtual void describe(const Device&, GpuState&) const {}  // what it offers and costs there
  virtual void maintain(GpuStates) {}
  virtual void report(const GpuState&, GpuStatus&) const {}
  virtual void restore() {}  // puts back files of its own that have been removed

  // A slice's life. vet() refuses what confirm() is sure to, before the request can queue or have
  // others suspended. `wanted` has no ID or grants yet, and `done` may come at once.
  virtual void vet(const Slice& /*wanted*/, pid_t /*caller*/, const Completion& done) { done({}); }
  // Says why a plan cannot be carried out yet, and sets about that.
  virtual std::optional<std::string> prepare(const Plan&, const Credentials&, const Policy&,
                                             GpuStates) {
    return std::nullopt;
  }
  virtual void complete(Slice&) const {}  // fills in what the job must be told
  // At the grant, a change and adoption, and safe to repeat. It throws unless the limits are then
  // in force.
  virtual void apply(RunningSlice&) {}
  // For limits that take slow work to put in force, after apply(). `done` may come at once.
  virtual void confirm(RunningSlice&, const Occasion&, const Completion& done) { done({}); }
  // None is needed if the result is empty. The stop may last for `how_long`.
  virtual Drain drain_for(const Slice&, Milliseconds /*how_long*/) { return {}; }
  // Whether a finished slice's record can go. If not, it sets about that, and wakes the agent
  // after.
  virtual bool lets_go(RunningSlice&) { return true; }
  virtual void release(RunningSlice&) {}  // also after an apply() that failed

  // The configuration.
  virtual void configure(const Config&) {}
  virtual std::vector<std::string> unapplied(GpuStates) const { return {}; }
  virtual bool has_applied(GpuStates) const { return true; }  // as far as grants should wait for
  virtual bool is_applying() const { return false; }          // and will be done in seconds

  // The agent's exit. What running jobs need stays for the next agent.
  virtual bool is_idle() const { return true; }
  virtual void wind_down() {}
  virtual bool has_wound_down() const { return true; }
};

}  // namespace gpuslice
