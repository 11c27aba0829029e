// NVML and the cgroup files can both block, so each cgroup is brought to what its slices add up to
// by one background step at a time. A slice's record names its cgroup before anything is done to
// that, and stays until the cap is off again, so the next agent finishes whatever this one began.
#include "agent/enforce/cgroup/driver_cap.h"

#include "agent/enforce/cgroup/cap_steps.h"
#include "agent/lifecycle/running_slices.h"
#include "agent/observe/monitored_gpu.h"
#include "base/text.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kCapTimeout = 10s;
// Somebody else can change a cap, and one that is above its slice's has to follow the job down.
constexpr Milliseconds kCapCheckInterval = 3s;
constexpr Milliseconds kCapRetryInterval = 500ms;
// A cap that will not come off must not keep its slice's room for ever.
constexpr int kMostTriesToClear = 3;

// On a GPU that it was not granted, a job may have too little for a context. It is not nothing, in
// case the driver charges for a GPU that a process only looks at.
constexpr Bytes kCapOnOtherGpus = 64 * kMiB;
constexpr const char* kStartedWithout = "it started without one";

bool needs_a_cap(const Slice& slice) { return slice.enforced() && !slice.whole; }

// A slice that does not say which pod it is for, such as a named claim's, may be any pod's.
bool may_be_in_pod_of(const Slice& slice, const Slice& capped) {
  return slice.lease && slice.lease->any_user && capped.lease && capped.lease->any_user &&
         (slice.lease->pod.empty() || slice.lease->pod == capped.lease->pod);
}

// Slurm makes a job's cgroup after the grant, and each task asks before it starts.
bool is_slurms(const Slice& slice) { return slice.lease && !slice.lease->any_user; }

}  // namespace

DriverCapEnforcer::DriverCapEnforcer(Node node,
                                     std::function<nvidia::Gpu(const GpuUuid&)> handle_of)
    : node_(std::move(node)), handle_of_(std::move(handle_of)) {}

std::string DriverCapEnforcer::why_not_on(const Device& device) const {
  return geteuid() == 0 ? device.can.why_no_driver_cap : "that needs an agent which runs as root";
}

void DriverCapEnforcer::describe(const Device& device, GpuState& gpu_state) const {
  if (setting_ == DriverCap::kRequired) gpu_state.why_no_driver_cap = why_not_on(device);
}

void DriverCapEnforcer::report(const GpuState& gpu_state, GpuStatus& status) const {
  const MonitoredGpu* gpu = node_.gpus.find(gpu_state.gpu);
  if (setting_ == DriverCap::kOff || gpu == nullptr) return;
  if (std::string why = why_not_on(gpu->device()); !why.empty()) {
    status.why_no_driver_cap = std::move(why);
  }
}

void DriverCapEnforcer::vet(const Slice& wanted, pid_t caller, const Completion& done) {
  // A job asks again if its agent has died, and may have been moved by then.
  if (!wanted.lease && wanted.leader && node_.slices.led_by(*wanted.leader) != nullptr)
    return done({});
  const auto vet_its_own_cap = [=, this](const Failure& failure) {
    // If no GPU can have the cap, it is placement that says why.
    if (failure || setting_ != DriverCap::kRequired || !needs_a_cap(wanted) || is_slurms(wanted) ||
        gpus_with_caps().empty()) {
      return done(failure);
    }
    const auto confirmation = expect(wanted.id, {Occasion::Kind::kGrant, caller}, done);
    // The GPU that does not answer may be one that it will not have. The grant is checked anyway.
    confirmation->timeout =
        node_.loop.after(kCapTimeout, [this, &late = *confirmation] { answer(late, {}); });
    look_for_cgroup(wanted, confirmation,
                    [this, confirmation](const CappedCgroup&) { answer(*confirmation, {}); });
  };
  if (wanted.lease || wanted.is_a_containers || groups_.empty()) return vet_its_own_cap({});

  // Whatever a command were granted, another slice's cap on its cgroup would hold it to less.
  std::vector<Slice> capped;
  for (const RunningSlice& running : node_.slices) {
    if (running.slice().cgroup && !running.has_ended()) capped.push_back(running.slice());
  }
  node_.loop.in_background([caller, capped] { require_outside(caller, capped); }, vet_its_own_cap);
}

void DriverCapEnforcer::confirm(RunningSlice& running, const Occasion& occasion,
                                const Completion& done) {
  const Slice& slice = running.slice();
  const bool is_change = occasion.kind == Occasion::Kind::kChange;
  if (!needs_a_cap(slice) || (!slice.cgroup && setting_ == DriverCap::kOff)) return done({});
  const bool is_too_late =
      is_change || (occasion.kind != Occasion::Kind::kGrant && !running.attached().empty());
  if (is_too_late && !(slice.cgroup && slice.cgroup->proven)) {
    if (running.why_no_driver_cap.empty()) running.why_no_driver_cap = kStartedWithout;
    return done({});
  }
  if (is_slurms(slice) && occasion.kind == Occasion::Kind::kGrant) return done({});
  const auto confirmation = expect(slice.id, occasion, done);
  // Each of a Slurm job's tasks has to be seen to be inside.
  const bool is_located = slice.cgroup && (is_change || !is_slurms(slice));
  is_located ? await_cap(*slice.cgroup, confirmation) : locate(slice, confirmation);
}

std::shared_ptr<DriverCapEnforcer::Confirmation> DriverCapEnforcer::expect(SliceId slice,
                                                                           const Occasion& occasion,
                                                                           const Completion& done) {
  auto confirmation = std::make_shared<Confirmation>(Confirmation{slice, occasion, done});
  confirmation->timeout = node_.loop.after(kCapTimeout, [this, &late = *confirmation] {
    answer(late,
           Error(Code::kTimeout, "the driver did not answer in " + format_duration(kCapTimeout)));
  });
  return confirmation;
}

void DriverCapEnforcer::answer(Confirmation& confirmation, const Failure& failure) {
  const Completion done = std::exchange(confirmation.done, nullptr);
  if (!done) return;
  if (!failure) return done({});
  if (RunningSlice* running = node_.slices.find(confirmation.slice)) {
    running->why_no_driver_cap = failure->cause();
    log("{}: the driver cannot cap it: {}", running->slice().name, failure->cause());
  }
  if (confirmation.occasion.kind == Occasion::Kind::kChange) {
    return done(
        Error(Code::kGpuFault,
              "the quota library has the new limits, but the driver's cap has not followed: " +
                  failure->cause(),
              "see 'gpuslice ls', while the agent keeps trying"));
  }
  if (setting_ != DriverCap::kRequired) return done({});
  done(Error(Code::kInvalid, protocol::kNoDriverCap + failure->cause(),
             failure->next_step().empty() ? "set gpuslice.driverCap to wherePossible, to do without"
                                          : failure->next_step()));
}

bool DriverCapEnforcer::awaits(const Confirmations& confirmations, const Slice& slice) {
  return std::ranges::any_of(confirmations,
                             [&](const auto& one) { return one->slice == slice.id && one->done; });
}

void DriverCapEnforcer::locate(const Slice& slice,
                               const std::shared_ptr<Confirmation>& confirmation) {
  for (const Grant& grant : slice.grants) {
    const MonitoredGpu* gpu = node_.gpus.find(grant.gpu);
    const std::string why = gpu != nullptr ? why_not_on(gpu->device()) : "its GPU is not there";
    if (!why.empty()) return answer(*confirmation, Error(Code::kInvalid, why));
  }
  look_for_cgroup(slice, confirmation, [this, confirmation](const CappedCgroup& cgroup) {
    RunningSlice* running = node_.slices.find(confirmation->slice);
    if (running == nullptr || running->has_ended()) throw Error(Code::kNotFound, "it has ended");
    const auto& recorded = running->slice().cgroup;  // Another task may have been first.
    if (recorded && recorded->directory != cgroup.directory) {
      throw Error(Code::kInvalid, "this process is outside " + printable(recorded->directory));
    }
    if (!recorded) running->amend([&](Slice& changed) { changed.cgroup = cgroup; });
    await_cap(cgroup, confirmation);
  });
}

void DriverCapEnforcer::look_for_cgroup(const Slice& slice,
                                        const std::shared_ptr<Confirmation>& confirmation,
                                        std::function<void(const CappedCgroup&)> use) {
  const auto found = std::make_shared<FoundCgroup>();
  std::vector<nvidia::Gpu> gpus;
  for (const GpuUuid& gpu : gpus_with_caps()) gpus.push_back(handle_of_(gpu));
  node_.loop.in_background(
      [found, slice, gpus, caller = confirmation->occasion.caller] {
        *found = find_cgroup(slice, caller, gpus);
      },
      [this, found, confirmation, use = std::move(use), ours = own_directories()](Failure failure) {
        // The cap that it found may have been put on, or taken off, while it looked.
        const std::string& place = found->place;
        const bool is_ours = ours.contains(place) || own_directories().contains(place);
        if (!failure && !is_ours) failure = found->earlier_cap;
        if (!failure) failure = failure_of([&] { use(found->cgroup); });
        if (failure) answer(*confirmation, failure);
      });
}

std::set<std::string> DriverCapEnforcer::own_directories() const {
  std::set<std::string> directories;
  for (const auto& [directory, group] : groups_) directories.insert(directory);
  for (const RunningSlice& running : node_.slices) {
    if (const auto& cgroup = running.slice().cgroup) directories.insert(cgroup->directory);
  }
  return directories;
}

std::vector<GpuUuid> DriverCapEnforcer::gpus_with_caps() const {
  std::vector<GpuUuid> found;
  for (const MonitoredGpu& gpu : node_.gpus) {
    if (why_not_on(gpu.device()).empty() && gpu.has_answered()) found.push_back(gpu.device().uuid);
  }
  return found;
}

void DriverCapEnforcer::await_cap(const CappedCgroup& cgroup,
                                  const std::shared_ptr<Confirmation>& confirmation) {
  Group& group = group_of(cgroup);
  group.waiting.push_back(confirmation);
  tend(group);
}

DriverCapEnforcer::Group& DriverCapEnforcer::group_of(const CappedCgroup& cgroup) {
  return groups_.try_emplace(cgroup.directory, Group{cgroup}).first->second;
}

std::vector<RunningSlice*> DriverCapEnforcer::slices_in(const Group& group) const {
  std::vector<RunningSlice*> found;
  for (RunningSlice& running : node_.slices) {
    const auto& cgroup = running.slice().cgroup;
    if (cgroup && cgroup->directory == group.cgroup.directory) found.push_back(&running);
  }
  return found;
}

// A cap that came after its job had started might miss what the job had by then. So if the first
// attempt fails, what it did is undone.
bool DriverCapEnforcer::counts(const RunningSlice& running, const Group& group) const {
  const Slice& slice = running.slice();
  return !running.is_finished() && slice.cgroup &&
         (slice.cgroup->proven || awaits(group.waiting, slice) || awaits(group.served, slice));
}

// A pod's cap holds all of its containers, including those whose slices have no cap of their own.
void DriverCapEnforcer::leave_room_for_others(
    Limits& limits, const std::vector<const RunningSlice*>& counted) const {
  for (const RunningSlice& other : node_.slices) {
    if (!may_be_in_pod_of(other.slice(), counted.front()->slice()) || other.is_finished() ||
        std::ranges::count(counted, &other) != 0) {
      continue;
    }
    for (const Grant& grant : other.slice().grants) {
      for (auto& [gpu, limit] : limits) {
        if (gpu == grant.gpu && limit) *limit += grant.memory;
      }
    }
  }
}

DriverCapEnforcer::Limits DriverCapEnforcer::limits_of(const Group& group) const {
  Limits limits;
  std::vector<const RunningSlice*> counted;
  for (const RunningSlice* running : slices_in(group)) {
    for (const Grant& grant : running->slice().grants) limits.try_emplace(grant.gpu);
    if (counts(*running, group)) counted.push_back(running);
  }
  for (const RunningSlice* running : counted) {
    for (const Grant& grant : running->slice().grants)
      limits[grant.gpu] = limits[grant.gpu].value_or(0) + grant.memory;
  }
  if (!counted.empty()) leave_room_for_others(limits, counted);
  // With no library to renumber them, a program takes the machine's first GPU. A pod or a Slurm job
  // may have been given others by other means, and it is for its scheduler to hide the rest.
  if (!counted.empty() && !counted.front()->slice().lease) {
    for (const GpuUuid& gpu : gpus_with_caps()) limits[gpu] = limits[gpu].value_or(kCapOnOtherGpus);
  }
  // A GPU that does not answer must not keep a slice from ending. Its cap comes off later.
  for (const GpuUuid& gpu : group.capped_on) limits.try_emplace(gpu);
  std::erase_if(limits, [this](const auto& entry) {
    const MonitoredGpu* gpu = node_.gpus.find(entry.first);
    return !entry.second && (gpu == nullptr || !gpu->has_answered());
  });
  return limits;
}

void DriverCapEnforcer::tend_all() {
  std::set<std::string> in_use;
  for (RunningSlice& running : node_.slices) {
    if (const auto& cgroup = running.slice().cgroup) {
      in_use.insert(group_of(*cgroup).cgroup.directory);
    } else if (setting_ != DriverCap::kOff && needs_a_cap(running.slice()) &&
               !running.attached().empty() && running.why_no_driver_cap.empty()) {
      running.why_no_driver_cap = kStartedWithout;  // under an earlier agent or configuration
    }
  }
  std::erase_if(groups_, [&](const auto& entry) {
    const Group& group = entry.second;
    const bool has_caps_left = !group.capped_on.empty() && group.cgroup.origin.empty() &&
                               group.failures < kMostTriesToClear;
    return !in_use.contains(entry.first) && !group.is_working && !has_caps_left;
  });
  for (auto& [directory, group] : groups_) tend(group);
}

void DriverCapEnforcer::tend(Group& group) {
  if (group.is_working) return;
  const Limits limits = limits_of(group);
  if (group.waiting.empty() && limits == group.tried && !node_.loop.has_reached(group.next_check))
    return;
  if (limits != group.tried) group.failures = 0;
  group.tried = limits;
  group.served = std::exchange(group.waiting, {});

  CapStep step{.cgroup = group.cgroup, .is_awaited = !group.served.empty()};
  for (const auto& [gpu, limit] : limits) {
    step.limits.emplace_back(handle_of_(gpu), limit);
    if (limit) group.capped_on.insert(gpu);
  }
  for (const RunningSlice* running : slices_in(group)) {
    const Slice& slice = running->slice();
    if (!counts(*running, group) || !slice.leader || !slice.ends_with_its_command()) continue;
    step.leaders.push_back(*slice.leader);
    if (slice.cgroup && !slice.cgroup->proven && !slice.cgroup->origin.empty())
      step.newcomers.push_back(*slice.leader);
  }
  if (!step.newcomers.empty()) {
    for (const RunningSlice& running : node_.slices) step.running.insert(running.slice().id);
  }
  group.is_working = true;
  group.next_check = node_.loop.in(kCapTimeout);
  node_.loop.in_background(step,
                           [this, &group](const Failure& failure) { conclude(group, failure); });
}

void DriverCapEnforcer::conclude(Group& group, const Failure& failure) {
  group.is_working = false;
  group.failures = failure ? group.failures + 1 : 0;
  group.next_check = node_.loop.in(failure ? kCapRetryInterval : kCapCheckInterval);
  if (failure && group.failures == 1 && group.served.empty())
    log("{}: {}", group.cgroup.directory, failure->cause());
  for (const auto& [gpu, limit] : group.tried) {
    if (!failure && !limit) group.capped_on.erase(gpu);
  }
  const Confirmations served = std::exchange(group.served, {});
  Failure unsaved;
  bool has_finished = false;
  for (RunningSlice* running : slices_in(group)) {
    const auto& cgroup = running->slice().cgroup;
    if (!cgroup) continue;
    if (!failure && !cgroup->proven && awaits(served, running->slice())) {
      unsaved =
          failure_of([&] { running->amend([](Slice& slice) { slice.cgroup->proven = true; }); });
    }
    has_finished = has_finished || running->is_finished();
    if (!cgroup->proven || running->is_finished()) continue;
    running->is_capped_by_driver = !failure;
    running->why_no_driver_cap = failure ? failure->cause() : "";
  }
  for (const auto& confirmation : served) answer(*confirmation, failure ? failure : unsaved);
  tend(group);
  if (has_finished) node_.wake();
}

bool DriverCapEnforcer::lets_go(RunningSlice& running) {
  if (!running.slice().cgroup) return true;
  Group& group = group_of(*running.slice().cgroup);
  // The cap of a step that hangs comes off when the step returns.
  if (group.is_working) return node_.loop.has_reached(group.next_check);
  const bool is_done = limits_of(group) == group.tried &&
                       (group.failures == 0 || group.failures >= kMostTriesToClear);
  if (!is_done) tend(group);
  return is_done;
}

}  // namespace gpuslice
