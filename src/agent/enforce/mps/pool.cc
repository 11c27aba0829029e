// What the pool does. What it says about itself is in mps_pool_view.cc.
#include "agent/enforce/mps/pool.h"

#include "agent/lifecycle/records.h"
#include "agent/observe/probe.h"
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
    indices.push_back(gpu.handle != nullptr ? std::to_string(gpu.index) : gpu.uuid.text);
  }
  return "MPS on GPU " + join(indices, ",");
}

// The agent may have run out of processes or descriptors, which no restart would mend.
bool is_daemons_fault(const std::optional<Error>& failure) {
  return failure && failure->code() != Code::kSystem;
}

// A server is out of FAULT as soon as its clients have gone, which may be before any check. They
// are not told that the fault may have been a neighbour's.
void note_gpu_fault(const ManagedDaemon& managed, RunningSlice& job) {
  if (job.occupancy.front().peak == 0) return;
  const std::string told = managed.with_log("a GPU fault in one client reached all of them");
  job.note_incident("under MPS, " + told);
  log("{}: {}; affected job: {}", label(managed), told, job.slice().name);
}

}  // namespace

std::vector<GpuUuid> sorted_gpus(const std::vector<Grant>& grants) {
  std::vector<GpuUuid> gpus;
  gpus.reserve(grants.size());
  for (const Grant& grant : grants) gpus.push_back(grant.gpu);
  std::sort(gpus.begin(), gpus.end());
  return gpus;
}

MpsPool::MpsPool(const StateDirectory& state, EventLoop& loop, const MonitoredGpus& gpus,
                 RunningSlices& jobs, EventLoop::Callback on_change)
    : state_(state),
      loop_(loop),
      gpus_(gpus),
      jobs_(jobs),
      on_change_(std::move(on_change)),
      client_limit_(nvidia::cuda_version() >= 13010 ? 60 : 48) {
  adopt_records<protocol::DaemonRecord>(
      state_.daemon_records(), "MPS daemon",
      [this](protocol::DaemonRecord record) { adopt(std::move(record)); });
}

void MpsPool::adopt(protocol::DaemonRecord record) {
  if (!has_gpu_of(record)) throw Error(Code::kNotFound, "none of its GPUs is there");
  Group& group = add(std::move(record));
  group.state = group.managed.record.proven ? State::kRunning : State::kStopping;
  group.managed.logs_read = group.managed.daemon.read_logs().end;
  log("{}: adopted", label(group.managed));
}

bool MpsPool::has_gpu_of(const protocol::DaemonRecord& record) const {
  return std::ranges::any_of(record.gpus,
                             [&](const auto& gpu) { return find_gpu(gpu.uuid, gpus_) != nullptr; });
}

MpsPool::Group& MpsPool::add(protocol::DaemonRecord record) {
  std::vector<GpuUuid> uuids;
  std::vector<nvidia::Gpu> gpus;
  for (const auto& gpu : record.gpus) {
    const MonitoredGpu* found = find_gpu(gpu.uuid, gpus_);
    if (found != nullptr) uuids.push_back(gpu.uuid);
    gpus.push_back(found != nullptr ? found->identity() : nvidia::Gpu{.uuid = gpu.uuid});
  }
  const std::string pipe = pipe_directory({&record.gpus.front().uuid, 1});
  mps::Site site{pipe, parent_path(pipe) + "/log"};
  if (record.uid != geteuid()) site.account = Credentials{record.uid, record.gid};
  return groups_.emplace_back(Group{
      {mps::Daemon(std::move(site)), std::move(gpus), state_.daemon_records(), std::move(record)},
      std::move(uuids)});
}

void MpsPool::configure(const MpsSettings& settings) {
  settings_ = settings;
  ++generation_;
  applying_ = Deadline(kLongestHoldUp);
  for (Group& group : groups_) group.next_step = Deadline(0ms);
  for (auto& [gpu, trouble] : troubles_) trouble.retry = Deadline(0ms);
}

void MpsPool::step(Group& group, const std::function<void(ManagedDaemon&)>& work,
                   std::function<void(const std::optional<Error>&)> done) {
  const auto copy = std::make_shared<ManagedDaemon>(group.managed);
  loop_.in_background(
      [copy, work] { work(*copy); },
      [this, &group, copy, done = std::move(done)](const std::optional<Error>& failure) {
        group.managed = *copy;
        group.working = false;
        done(failure);
      });
  group.working = true;
}

void MpsPool::start(const std::vector<GpuUuid>& gpus, const Credentials& owner,
                    std::span<const GpuState> gpu_states) {
  const Credentials runner = settings_.multi_user ? Credentials{geteuid(), getegid()} : owner;
  protocol::DaemonRecord record{
      boot_id(), {}, runner.uid, runner.gid, settings_.multi_user, settings_.exclusive};
  bool with_client = true;
  for (const GpuUuid& gpu : gpus) {
    if (const auto trouble = troubles_.find(gpu);
        trouble != troubles_.end() && !trouble->second.retry.passed()) {
      return;
    }
    record.gpus.push_back({gpu});
    with_client = with_client && has_room_for_probe(state_of(gpu, gpu_states));
  }
  Group& group = add(std::move(record));
  log("{}: starting", label(group.managed));
  step(
      group, [with_client](ManagedDaemon& managed) { managed.bring_up(with_client); },
      [this, &group, generation = generation_](const std::optional<Error>& failure) {
        if (failure) return fail(group, failure->cause());
        log("{}: running in {}", label(group.managed), group.managed.daemon.site().pipe_directory);
        group.state = State::kRunning;
        group.verified_generation = generation;
        group.running_since = group.needed_at = Clock::now();
        group.next_step = Deadline(generation == generation_ ? kCheckInterval : 0ms);
        for (const GpuUuid& gpu : group.gpus) troubles_[gpu].problem.clear();
        for (RunningSlice* job : jobs_of(group)) {  // What they reported was about the last daemon.
          job->read_ledger();
          job->mps_failures_seen = job->usage().mps_failures;
        }
        on_change_();
      });
}

void MpsPool::check(Group& group) {
  group.next_step = Deadline(kCheckInterval);
  step(group, &ManagedDaemon::check,
       [this, &group, generation = generation_, doubts = group.doubts,
        was_asked = group.managed.unasked.empty()](const std::optional<Error>& failure) {
         if (group.state == State::kStopping) return stop(group);
         group.doubts -= doubts;
         if (doubts > 0) on_change_();
         if (is_daemons_fault(failure)) return fail(group, failure->cause());
         if (failure) group.managed.unasked = failure->cause();
         const std::string& unasked = group.managed.unasked;
         if (was_asked && !unasked.empty()) {
           log("{}: cannot be asked, so only its processes and log are watched: {}",
               label(group.managed), unasked);
         }
         if (group.managed.had_gpu_fault) {
           for (RunningSlice* job : jobs_of(group)) note_gpu_fault(group.managed, *job);
         }
         // One that was not asked is fit for jobs, but has answered under no new configuration.
         const int verified = unasked.empty() ? generation : std::max(group.verified_generation, 0);
         if (std::exchange(group.verified_generation, verified) != verified) on_change_();
       });
}

void MpsPool::stop(Group& group) {
  group.state = State::kStopping;
  if (group.working) return;  // The check that is running comes back here.
  step(group, &ManagedDaemon::tear_down, [this, &group](const std::optional<Error>& failure) {
    log("{}: {}", label(group.managed), failure ? failure->what() : "stopped");
    for (const GpuUuid& gpu : group.gpus) {
      Trouble& trouble = troubles_[gpu];
      if (std::exchange(trouble.stuck, false)) trouble.problem.clear();
    }
    // It is tried again on the GPUs that still need it, or by an agent that finds them.
    if (failure && has_gpu_of(group.managed.record)) {
      Group& rest = add(group.managed.record);
      rest.state = State::kStopping;
      rest.next_step = Deadline(5s);
      for (const GpuUuid& gpu : rest.gpus) {
        troubles_[gpu].problem = failure->cause();
        troubles_[gpu].stuck = true;
      }
    }
    groups_.remove_if([&](const Group& other) { return &other == &group; });
    on_change_();
  });
}

void MpsPool::fail(Group& group, const std::string& problem) {
  const std::string told = group.managed.with_log(problem);
  const bool was_running = group.state == State::kRunning;
  for (const GpuUuid& gpu : group.gpus) {
    Trouble& trouble = troubles_[gpu];
    if (was_running && Clock::now() - group.running_since > kProbation) trouble.setbacks = 0;
    // The first restart of a daemon that did work comes at once.
    const int pauses = ++trouble.setbacks - int(was_running);
    trouble.retry = Deadline(pauses == 0 ? 0ms : pause_after(pauses));
    trouble.problem = told;
  }
  std::vector<std::string> affected;
  for (RunningSlice* job : was_running ? jobs_of(group) : std::vector<RunningSlice*>()) {
    affected.push_back(job->slice().name);
    job->note_incident(
        fmt::format("MPS failed under it, so any CUDA work that it had begun is lost: {}", told));
  }
  log("{}: {}{}", label(group.managed), told,
      affected.empty() ? "" : "; affected jobs: " + join(affected, ", "));
  stop(group);
  on_change_();
}

// A server can turn every client away and still call itself ACTIVE. Only the jobs can tell.
void MpsPool::collect_reports(Group& group) {
  constexpr int kConnectionFailed = 805;
  constexpr int kServerNotReady = 807;
  for (RunningSlice* job : jobs_of(group)) {
    const ledger::Usage& usage = job->usage();
    if (!usage.intact ||
        std::exchange(job->mps_failures_seen, usage.mps_failures) == usage.mps_failures) {
      continue;
    }
    const int error = usage.last_mps_failure;
    if (group.ignore_reports.passed() && (error == kConnectionFailed || error == kServerNotReady)) {
      group.reports[job->slice().id] =
          fmt::format("the server turned {} away with CUDA error {}", job->slice().name, error);
    }
  }
}

// A restart ends every client's work, and one job can be turned away for reasons of its own. So a
// real client decides. On a full GPU that is not possible: there the report stands only if a second
// job bears it out, or if nobody else has anything to lose.
void MpsPool::weigh_reports(Group& group, std::span<const GpuState> gpu_states) {
  const std::string report = group.reports.begin()->second;
  const auto has_room = [&](const GpuUuid& gpu) {
    return has_room_for_probe(state_of(gpu, gpu_states));
  };
  if (std::all_of(group.gpus.begin(), group.gpus.end(), has_room)) {
    group.reports.clear();
    ++group.doubts;
    return step(group, &ManagedDaemon::prove,
                [this, &group, report](const std::optional<Error>& failure) {
                  --group.doubts;
                  if (group.state == State::kStopping) return stop(group);
                  if (is_daemons_fault(failure)) {
                    return fail(group, fmt::format("{}, and {}", report, failure->cause()));
                  }
                  on_change_();
                });
  }
  const std::vector<RunningSlice*> jobs = jobs_of(group);
  const bool others_at_work = std::any_of(jobs.begin(), jobs.end(), [&](const RunningSlice* job) {
    return !group.reports.contains(job->slice().id) && !job->attached().empty();
  });
  if (group.reports.size() > 1 || !others_at_work) fail(group, report);
}

void MpsPool::hear_from(RunningSlice& job) {
  Group* group =
      job.slice().mode == Mode::kOverlap ? group_on(job.slice().grants.front().gpu) : nullptr;
  if (group == nullptr || group->state != State::kRunning) return;
  collect_reports(*group);
  // It may have been killed with work in flight, and the next job may be on its way already.
  if (!job.slice().lease && job.occupancy.front().peak == 0) return;
  const ManagedDaemon& managed = group->managed;
  if (managed.daemon.read_logs(managed.logs_read).gpu_fault) note_gpu_fault(managed, job);
  ++group->doubts;
  group->next_step = Deadline(0ms);
  on_change_();
}

void MpsPool::tend(Group& group, std::span<const GpuState> gpu_states) {
  const GpuState& gpu_state = state_of(group.gpus.front(), gpu_states);
  if (group.state == State::kRunning) {
    if (is_needed(gpu_state)) group.needed_at = Clock::now();
    const bool must_make_way =
        winding_down_ || is_outdated(group) || (settings_.keep_up && group.gpus.size() > 1);
    const bool has_idled =
        !is_needed(gpu_state) && Clock::now() - group.needed_at >= settings_.idle_timeout;
    if (!gpu_state.has(Mode::kOverlap) && (must_make_way || has_idled)) return stop(group);
    collect_reports(group);
    if (!group.working && !group.reports.empty()) weigh_reports(group, gpu_states);
  }
  if (group.working || !group.next_step.passed()) return;
  group.state == State::kRunning ? check(group) : stop(group);
}

void MpsPool::start_missing(std::span<const GpuState> gpu_states) {
  const auto are_free = [&](const std::vector<GpuUuid>& gpus) {
    return std::all_of(gpus.begin(), gpus.end(), [&](const GpuUuid& gpu) {
      const MonitoredGpu* found = find_gpu(gpu, gpus_);
      return found != nullptr && group_on(gpu) == nullptr &&
             why_unusable(found->identity()).empty();
    });
  };
  for (const RunningSlice& job : jobs_) {
    const Slice& slice = job.slice();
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

void MpsPool::maintain(std::span<const GpuState> gpu_states) {
  for (Group& group : groups_) tend(group, gpu_states);
  if (!winding_down_) start_missing(gpu_states);
}

bool MpsPool::prepare(const Plan& plan, const Credentials& owner, const Policy& policy,
                      std::span<const GpuState> gpu_states) {
  const std::vector<GpuUuid> gpus = sorted_gpus(plan.grants);
  bool clear = true;
  for (const GpuUuid& gpu : gpus) {
    Group* group = group_on(gpu);
    if (group == nullptr) continue;
    if (plan.mode == Mode::kIsolated &&
        !displaces_mps(state_of(gpu, gpu_states), plan.whole, policy)) {
      // Until its server has been measured, the room that is left is not known.
      clear = clear && group->state != State::kStarting;
      continue;
    }
    const protocol::DaemonRecord& record = group->managed.record;
    const bool suits = plan.mode == Mode::kOverlap && group->gpus == gpus && !is_outdated(*group) &&
                       (record.multi_user || record.uid == owner.uid);
    if (suits) {
      return group->state == State::kRunning && group->verified_generation >= 0 &&
             group->doubts == 0;
    }
    if (group->state == State::kRunning && !state_of(gpu, gpu_states).has(Mode::kOverlap))
      stop(*group);
    clear = false;
  }
  if (plan.mode == Mode::kIsolated) return clear;
  if (clear) start(gpus, owner, gpu_states);
  return false;
}

std::optional<mps::Daemon> MpsPool::lend_for_stop(const Slice& slice, Milliseconds how_long) {
  Group* group = slice.mode == Mode::kOverlap ? group_on(slice.grants.front().gpu) : nullptr;
  if (group == nullptr || group->state != State::kRunning) return std::nullopt;
  group->ignore_reports = Deadline(how_long);
  return group->managed.daemon;
}

}  // namespace gpuslice
