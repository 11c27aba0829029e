// What the pool does. What it says about itself is in pool_view.cc.
#include "agent/enforce/mps/pool.h"

#include "agent/lifecycle/records.h"
#include "agent/observe/probe.h"
#include "agent/state_files.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "policy/offer.h"

namespace gpuslice {
namespace {

// With the 6 s that a check waits for its answer, a wedged daemon is noticed within 10 s.
constexpr Milliseconds kCheckInterval = 1900ms;
// A daemon that has run this long is forgiven its earlier failures.
constexpr Milliseconds kProbation = 60s;
// How long grants wait for daemons to answer under a new configuration.
constexpr Milliseconds kLongestHoldUp = 15s;

Milliseconds pause_after(int setbacks) {
  return std::min<Milliseconds>(30s, 5s * (1 << std::min(setbacks - 1, 3)));
}

std::string label(const ManagedDaemon& managed) {
  std::vector<std::string> indices;
  indices.reserve(managed.gpus.size());
  for (const nvidia::Gpu& gpu : managed.gpus) {
    indices.push_back(gpu.handle != nullptr ? gpu.index.text() : gpu.uuid.text);
  }
  return "MPS on GPU " + join(indices, ",");
}

// The agent may have run out of processes or descriptors, which no restart would mend.
bool is_daemons_fault(const Failure& failure) {
  return failure && failure->code() != Code::kSystem;
}

// A server is out of FAULT as soon as its clients have gone, which may be before any check. They
// are not told that the fault may have been a neighbour's.
void note_gpu_fault(const ManagedDaemon& managed, RunningSlice& running) {
  if (running.occupancy.front().peak == 0) return;
  const std::string told = managed.with_log("a GPU fault in one client reached all of them");
  running.note_incident("under MPS, " + told);
  log("{}: {}; affected job: {}", label(managed), told, running.slice().name);
}

}  // namespace

MpsPool::MpsPool(const Node& node, DaemonSteps steps)
    : state_(node.options.state),
      loop_(node.loop),
      gpus_(node.gpus),
      slices_(node.slices),
      wake_(node.wake),
      steps_(std::move(steps)) {
  adopt_records<protocol::DaemonRecord>(
      state_.daemon_records(), "MPS daemon",
      [this](protocol::DaemonRecord record) { adopt(std::move(record)); });
  gpus_known_ = gpus_.generation();
}

void MpsPool::adopt(protocol::DaemonRecord record) {
  if (record.gpus.empty()) throw Error(Code::kInvalid, "the record names no GPU");
  if (!has_gpu_of(record)) return awaiting_gpus_.push_back(std::move(record));
  if (std::ranges::any_of(record.gpus, [&](const auto& gpu) { return group_on(gpu.uuid); })) return;
  Group& group = add(std::move(record));
  group.state = group.managed.record.proven ? State::kRunning : State::kStopping;
  group.managed.logs_read = group.managed.daemon.read_logs().end;
  log("{}: adopted", label(group.managed));
}

bool MpsPool::has_gpu_of(const protocol::DaemonRecord& record) const {
  return std::ranges::any_of(record.gpus, [&](const auto& gpu) { return gpus_.find(gpu.uuid); });
}

MpsPool::Group& MpsPool::add(protocol::DaemonRecord record) {
  const std::string pipe = pipe_directory({&record.gpus.front().uuid, 1});
  mps::Site site{pipe, parent_path(pipe) + "/log"};
  if (record.uid != geteuid()) site.account = Credentials{record.uid, record.gid};
  Group& group = groups_.emplace_back(
      Group{{mps::Daemon(std::move(site)), {}, state_.daemon_records(), std::move(record)}});
  group.running_since = group.needed_at = loop_.now();
  locate_gpus(group);
  return group;
}

void MpsPool::locate_gpus(Group& group) const {
  group.gpus.clear();
  group.managed.gpus.clear();
  for (const auto& gpu : group.managed.record.gpus) {
    if (gpus_.find(gpu.uuid) != nullptr) group.gpus.push_back(gpu.uuid);
    group.managed.gpus.push_back(steps_.handle_of(gpu.uuid));
  }
}

void MpsPool::catch_up() {
  spoken_for_.clear();
  for (const Callback& follow_up : std::exchange(finished_, {})) log_failure(failure_of(follow_up));
  for (Group& group : groups_) {
    const bool was_disturbed = group.is_disturbed;
    group.is_disturbed = group.state == State::kRunning && steps_.seems_disturbed(group.managed);
    if (group.is_disturbed && !was_disturbed) group.next_step = loop_.now();
  }
  if (gpus_known_ == gpus_.generation()) return;
  // A GPU that was hung when the agent started may have a daemon at work.
  for (Group& group : groups_) {
    if (has_gpu_of(group.managed.record)) locate_gpus(group);
  }
  for (auto& record : std::exchange(awaiting_gpus_, {})) adopt(std::move(record));
  gpus_known_ = gpus_.generation();
}

void MpsPool::restore() {
  for (const Group& group : groups_) {
    const bool is_being_written = group.working && group.state != State::kRunning;
    if (!is_being_written && !identity_of(group.managed.record_path())) group.managed.save();
  }
  for (const protocol::DaemonRecord& record : awaiting_gpus_) {
    const std::string path = record_path_in(state_.daemon_records(), record);
    if (!identity_of(path)) replace_file(path, protocol::encode(record));
  }
}

void MpsPool::configure(const Config& config) {
  settings_ = config.mps;
  ++generation_;
  applying_until_ = loop_.in(kLongestHoldUp);
  for (Group& group : groups_) group.next_step = loop_.now();
  for (auto& [gpu, trouble] : troubles_) trouble.retry_at = loop_.now();
}

void MpsPool::step(Group& group, const std::function<void(ManagedDaemon&)>& work, Completion done) {
  const auto copy = std::make_shared<ManagedDaemon>(group.managed);
  loop_.in_background([copy, work] { work(*copy); },
                      [this, &group, copy, done = std::move(done)](const Failure& failure) {
                        finished_.emplace_back([&group, copy, done, failure] {
                          copy->gpus = std::move(group.managed.gpus);
                          group.managed = *copy;
                          group.working = false;
                          done(failure);
                        });
                        wake_();
                      });
  group.working = true;
}

bool MpsPool::waits_for_memory(const std::vector<GpuUuid>& gpus, GpuStates gpu_states) {
  const bool waits = std::ranges::any_of(
      gpus, [&](const GpuUuid& gpu) { return is_too_soon_for_probe(state_of(gpu, gpu_states)); });
  if (waits) next_look_ = loop_.after(25ms, wake_);  // The driver gives no event for freed memory.
  return waits;
}

void MpsPool::start(const std::vector<GpuUuid>& gpus, const Credentials& owner,
                    GpuStates gpu_states) {
  const Credentials runner = settings_.multi_user ? Credentials{geteuid(), getegid()} : owner;
  protocol::DaemonRecord record{
      boot_id(), {}, runner.uid, runner.gid, settings_.multi_user, settings_.exclusive};
  bool with_client = true;
  for (const GpuUuid& gpu : gpus) {
    if (const auto trouble = troubles_.find(gpu);
        trouble != troubles_.end() && !loop_.has_reached(trouble->second.retry_at)) {
      return;
    }
    record.gpus.push_back({gpu});
    with_client = with_client && has_room_for_probe(state_of(gpu, gpu_states));
  }
  if (waits_for_memory(gpus, gpu_states)) return;
  Group& group = add(std::move(record));
  log("{}: starting", label(group.managed));
  step(
      group,
      [bring_up = steps_.bring_up, with_client](ManagedDaemon& managed) {
        bring_up(managed, with_client);
      },
      [this, &group, generation = generation_](const Failure& failure) {
        if (failure) return fail(group, failure->cause());
        log("{}: running in {}", label(group.managed), group.managed.daemon.site().pipe_directory);
        group.state = State::kRunning;
        group.verified_generation = generation;
        group.running_since = group.needed_at = loop_.now();
        group.next_step = loop_.in(generation == generation_ ? kCheckInterval : 0ms);
        for (const GpuUuid& gpu : group.gpus) troubles_[gpu].problem.clear();
        for (RunningSlice* running :
             jobs_of(group)) {  // What they reported was about the last daemon.
          running->read_ledger();
          running->mps_failures_seen = running->usage().mps_failures;
        }
      });
}

void MpsPool::check(Group& group) {
  group.next_step = loop_.in(kCheckInterval);
  step(group, steps_.check,
       [this, &group, generation = generation_, doubts = group.doubts,
        was_asked = group.managed.unasked.empty()](const Failure& failure) {
         if (group.state == State::kStopping) return stop(group);
         group.doubts -= doubts;
         if (is_daemons_fault(failure)) return fail(group, failure->cause());
         if (failure) group.managed.unasked = failure->cause();
         const std::string& unasked = group.managed.unasked;
         if (was_asked && !unasked.empty()) {
           log("{}: cannot be asked, so only its processes and log are watched: {}",
               label(group.managed), unasked);
         }
         if (group.managed.had_gpu_fault) {
           for (RunningSlice* running : jobs_of(group)) note_gpu_fault(group.managed, *running);
         }
         // One that was not asked is fit for jobs, but has answered under no new configuration.
         group.verified_generation =
             unasked.empty() ? generation : std::max(group.verified_generation, 0);
       });
}

void MpsPool::stop(Group& group) {
  group.state = State::kStopping;
  if (group.working) return;  // The check that is running comes back here.
  step(group, steps_.tear_down, [this, &group](const Failure& failure) {
    log("{}: {}", label(group.managed), failure ? failure->what() : "stopped");
    for (const GpuUuid& gpu : group.gpus) {
      Trouble& trouble = troubles_[gpu];
      if (std::exchange(trouble.stuck, false)) trouble.problem.clear();
    }
    // It is tried again on the GPUs that still need it, or when they are found.
    if (failure && has_gpu_of(group.managed.record)) {
      Group& rest = add(group.managed.record);
      rest.state = State::kStopping;
      rest.next_step = loop_.in(5s);
      for (const GpuUuid& gpu : rest.gpus) {
        troubles_[gpu].problem = failure->cause();
        troubles_[gpu].stuck = true;
      }
    } else if (failure) {
      awaiting_gpus_.push_back(group.managed.record);
    }
    groups_.remove_if([&](const Group& other) { return &other == &group; });
  });
}

void MpsPool::fail(Group& group, const std::string& problem) {
  const std::string told = group.managed.with_log(problem);
  const bool was_running = group.state == State::kRunning;
  for (const GpuUuid& gpu : group.gpus) {
    Trouble& trouble = troubles_[gpu];
    if (was_running && loop_.now() - group.running_since > kProbation) trouble.setbacks = 0;
    // The first restart of a daemon that did work comes at once.
    const int pauses = ++trouble.setbacks - int(was_running);
    trouble.retry_at = loop_.in(pauses == 0 ? 0ms : pause_after(pauses));
    trouble.problem = told;
  }
  std::vector<std::string> affected;
  for (RunningSlice* running : was_running ? jobs_of(group) : std::vector<RunningSlice*>()) {
    affected.push_back(running->slice().name);
    running->note_incident(
        fmt::format("MPS failed under it, so any CUDA work that it had begun is lost: {}", told));
  }
  log("{}: {}{}", label(group.managed), told,
      affected.empty() ? "" : "; affected jobs: " + join(affected, ", "));
  stop(group);
}

// A server can turn every client away and still call itself ACTIVE. Only the jobs can tell.
void MpsPool::collect_reports(Group& group) {
  constexpr int kConnectionFailed = 805;
  constexpr int kServerNotReady = 807;
  for (RunningSlice* running : jobs_of(group)) {
    const ledger::Usage& usage = running->usage();
    if (!usage.intact ||
        std::exchange(running->mps_failures_seen, usage.mps_failures) == usage.mps_failures) {
      continue;
    }
    const int error = usage.last_mps_failure;
    if (loop_.has_reached(group.ignore_reports_until) &&
        (error == kConnectionFailed || error == kServerNotReady)) {
      group.reports[running->slice().id] =
          fmt::format("the server turned {} away with CUDA error {}", running->slice().name, error);
    }
  }
}

// A restart ends every client's work, and one job can be turned away for reasons of its own. So a
// real client decides. On a full GPU that is not possible: there the report stands only if a second
// job bears it out, or if nobody else has anything to lose.
void MpsPool::weigh_reports(Group& group, GpuStates gpu_states) {
  const std::string report = group.reports.begin()->second;
  const auto has_room = [&](const GpuUuid& gpu) {
    return has_room_for_probe(state_of(gpu, gpu_states));
  };
  if (std::all_of(group.gpus.begin(), group.gpus.end(), has_room)) {
    if (waits_for_memory(group.gpus, gpu_states)) return;
    group.reports.clear();
    ++group.doubts;
    return step(group, steps_.prove, [this, &group, report](const Failure& failure) {
      --group.doubts;
      if (group.state == State::kStopping) return stop(group);
      if (is_daemons_fault(failure)) {
        return fail(group, fmt::format("{}, and {}", report, failure->cause()));
      }
    });
  }
  const std::vector<RunningSlice*> jobs = jobs_of(group);
  const bool others_at_work =
      std::any_of(jobs.begin(), jobs.end(), [&](const RunningSlice* running) {
        return !group.reports.contains(running->slice().id) && !running->attached().empty();
      });
  if (group.reports.size() > 1 || !others_at_work) fail(group, report);
}

void MpsPool::release(RunningSlice& running) {
  Group* group = running.slice().mode == Mode::kOverlap
                     ? group_on(running.slice().grants.front().gpu)
                     : nullptr;
  if (group == nullptr || group->state != State::kRunning) return;
  collect_reports(*group);
  // It may have been killed with work in flight, and the next job may be on its way already.
  if (running.slice().ends_with_its_command() && running.occupancy.front().peak == 0) return;
  const ManagedDaemon& managed = group->managed;
  if (managed.daemon.read_logs(managed.logs_read).gpu_fault) note_gpu_fault(managed, running);
  ++group->doubts;
  group->next_step = loop_.now();
}

void MpsPool::tend(Group& group, GpuStates gpu_states) {
  // Its MIG instance has been destroyed.
  if (gpus_.find(group.gpus.front()) == nullptr) return group.working ? void() : stop(group);
  const GpuState& gpu_state = state_of(group.gpus.front(), gpu_states);
  if (group.state == State::kRunning) {
    if (is_needed(gpu_state)) group.needed_at = loop_.now();
    const bool must_make_way = winding_down_ || gpu_state.drained || is_outdated(group) ||
                               (settings_.keep_up && group.gpus.size() > 1);
    const bool has_idled =
        !is_needed(gpu_state) && loop_.now() - group.needed_at >= settings_.idle_timeout;
    if (!gpu_state.has(Mode::kOverlap) && (must_make_way || has_idled)) return stop(group);
    // Its jobs' next processes need one that they can reach.
    if (group.managed.unreachable && std::ranges::all_of(jobs_of(group), &RunningSlice::is_idle)) {
      return stop(group);
    }
    collect_reports(group);
    if (group.managed.unreachable) group.reports.clear();
    if (!group.working && !group.reports.empty()) weigh_reports(group, gpu_states);
  }
  if (group.working || !loop_.has_reached(group.next_step)) return;
  group.state == State::kRunning ? check(group) : stop(group);
}

void MpsPool::start_missing(GpuStates gpu_states) {
  const auto are_free = [&](const std::vector<GpuUuid>& gpus) {
    return std::all_of(gpus.begin(), gpus.end(), [&](const GpuUuid& gpu) {
      const MonitoredGpu* found = gpus_.find(gpu);
      return found != nullptr && group_on(gpu) == nullptr && why_unusable(found->device()).empty();
    });
  };
  for (const RunningSlice& running : slices_) {
    const Slice& slice = running.slice();
    if (slice.mode != Mode::kOverlap || group_on(slice.grants.front().gpu) != nullptr) continue;
    if (const auto gpus = sorted_gpus(slice.grants); are_free(gpus)) {
      start(gpus, {slice.uid, slice.gid}, gpu_states);
    }
  }
  for (const GpuState& gpu_state : gpu_states) {
    if (is_needed(gpu_state) && !gpu_state.has(Mode::kOverlap) && has_room_for_probe(gpu_state) &&
        are_free({gpu_state.gpu})) {
      start({gpu_state.gpu}, {geteuid(), getegid()}, gpu_states);
    }
  }
}

void MpsPool::maintain(GpuStates gpu_states) {
  for (Group& group : groups_) tend(group, gpu_states);
  if (!winding_down_) start_missing(gpu_states);
}

std::optional<std::string> MpsPool::prepare(const Plan& plan, const Credentials& owner,
                                            const Policy& policy, GpuStates gpu_states) {
  const std::vector<GpuUuid> gpus = sorted_gpus(plan.grants);
  // Two requests that need different daemons would stop each other's for ever. So the first of a
  // round that has to wait has the say on its GPUs.
  const bool has_the_say =
      std::ranges::none_of(gpus, [&](const GpuUuid& gpu) { return spoken_for_.contains(gpu); });
  bool is_clear = true;
  bool is_served = false;
  for (const GpuUuid& gpu : gpus) {
    Group* group = group_on(gpu);
    if (group == nullptr) continue;
    const GpuState& gpu_state = state_of(gpu, gpu_states);
    if (plan.mode == Mode::kIsolated && !displaces_mps(gpu_state, plan.whole, policy)) {
      // Until its server has been measured, the room that is left is not known.
      is_clear = is_clear && group->state != State::kStarting;
      continue;
    }
    is_clear = false;
    const bool is_running = group->state == State::kRunning;
    if (plan.mode == Mode::kOverlap && suits(*group, gpus, owner)) {
      is_served = is_running && group->verified_generation >= 0 && group->doubts == 0 &&
                  !group->is_disturbed;
    } else if (has_the_say && is_running && !gpu_state.has(Mode::kOverlap)) {
      stop(*group);
    }
  }
  if (plan.mode == Mode::kIsolated ? is_clear : is_served) return std::nullopt;
  if (has_the_say && is_clear) start(gpus, owner, gpu_states);
  spoken_for_.insert(gpus.begin(), gpus.end());
  return "MPS is starting or stopping";
}

void MpsPool::complete(Slice& slice) const {
  if (slice.mode == Mode::kOverlap) {
    slice.mps_pipe_directory = pipe_directory(sorted_gpus(slice.grants));
  }
  slice.launch_percentage = slice.thread_percentage();
}

Drain MpsPool::drain_for(const Slice& slice, Milliseconds how_long) {
  Group* group = slice.mode == Mode::kOverlap ? group_on(slice.grants.front().gpu) : nullptr;
  if (group == nullptr || group->state != State::kRunning) return {};
  group->ignore_reports_until = loop_.in(how_long);
  return steps_.drain(group->managed.daemon, slice.name);
}

}  // namespace gpuslice
