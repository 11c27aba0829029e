#include "agent/observe/survey.h"

#include <thread>

namespace gpuslice {
namespace {

// A busy driver can hold NVML up for a second or two while it makes or destroys a context.
constexpr Milliseconds kNvmlPatience = 4s;
// A process that calls exec leaves its ledger a moment before NVML stops listing it.
constexpr Milliseconds kEscapeTime = 1500ms;
constexpr Milliseconds kProcPatience = 250ms;

// The total in use is reported to exceed the sum of the processes by 3 to 13 MiB. It is the
// driver's.
constexpr Bytes kDriverSlack = 16 * kMiB;
// A process that NVML gives no figure for cannot count its loaded code.
constexpr Bytes kUnchargedPerProcess = 512 * kMiB;
// Servers are reported to hold 25 to 60 MiB.
constexpr Bytes kLargestMpsServer = 128 * kMiB;

// Takes a process out, unless its PID may stand for others too.
std::optional<Bytes> claim(std::map<pid_t, nvidia::GpuProcess>& unclaimed, pid_t pid) {
  const auto found = unclaimed.find(pid);
  if (found == unclaimed.end() || found->second.may_be_several()) return std::nullopt;
  return unclaimed.extract(found).mapped().memory;
}

}  // namespace

Survey::Survey(EventLoop& loop, MonitoredGpus& gpus, RunningSlices& jobs, const MpsPool& mps,
               EventLoop::Callback on_exit)
    : loop_(loop), gpus_(gpus), jobs_(jobs), mps_(mps), on_exit_(std::move(on_exit)) {
  for (const MonitoredGpu& gpu : gpus_) findings_[gpu.identity().uuid];
}

void Survey::take(bool with_utilization) {
  for (MonitoredGpu& gpu : gpus_) gpu.begin_read(with_utilization);
  const Deadline deadline(kNvmlPatience);
  for (MonitoredGpu& gpu : gpus_) gpu.finish_read(deadline);
  // Ledgers second: a process joins its ledger before NVML lists it.
  for (RunningSlice& job : jobs_) {
    job.read_ledger();
    job.escapes.clear();
  }
  for (const MonitoredGpu& gpu : gpus_) account_for(gpu);
}

void Survey::expect_release(const GpuUuid& gpu) {
  if (findings_.contains(gpu)) findings_.at(gpu).residue.expect_release(Clock::now());
}

// Takes the ledgers' processes out of `unclaimed`, and returns how much memory is theirs.
//
// A job in a container and the agent may know one process by two numbers, since newer drivers give
// each caller the PIDs of its own namespace. So the kernel's word to us comes first. The process's
// own claim serves where both get the host's PIDs and the agent is in a container.
Survey::Credit Survey::credit_ledgers(const GpuUuid& gpu, Unclaimed& unclaimed) {
  std::map<const ledger::ProcessUsage*, std::optional<Bytes>> figures;
  for (const RunningSlice& job : jobs_) {
    if (!job.position_of(gpu)) continue;
    for (const auto& process : job.attached()) figures[&process] = claim(unclaimed, process.pid);
  }

  Credit theirs;
  for (RunningSlice& job : jobs_) {
    const auto position = job.position_of(gpu);
    if (!position) continue;
    Credit own;
    for (const ledger::ProcessUsage& process : job.attached()) {
      const bool has_context = job.usage().intact && (process.context_mask >> *position & 1) != 0;
      const Bytes charge = job.usage().intact ? static_cast<Bytes>(process.memory[*position]) : 0;
      std::optional<Bytes> figure = figures.at(&process);
      if (!figure && has_context) figure = claim(unclaimed, static_cast<pid_t>(process.nvml_pid));
      if (figure > 0) {
        own.listed += *figure;
        own.managed += std::max<Bytes>(charge - *figure, 0);
        continue;
      }
      own.unlisted += charge;
      own.uncharged += has_context ? kUnchargedPerProcess : 0;
      own.nameless += figure ? 0 : charge;
      theirs.nameless_count += !figure && has_context ? 1 : 0;
    }
    job.occupancy[*position].held = own.listed;
    // Beyond NVML's figures, a job is given credit only for what it has been granted.
    Bytes room = std::max<Bytes>(job.believable(*position) - own.listed, 0);
    const auto allow = [&](Bytes wanted) {
      const Bytes allowed = std::min(room, wanted);
      room -= allowed;
      return allowed;
    };
    theirs.listed += own.listed;
    theirs.nameless += std::min(own.nameless, room);
    theirs.unlisted += allow(own.unlisted);
    theirs.managed += allow(own.managed);
    theirs.uncharged += allow(own.uncharged);
  }
  return theirs;
}

bool Survey::runs_mps_server(const MonitoredGpu& gpu) const {
  GpuState gpu_state{gpu.identity().uuid};
  mps_.describe(gpu.identity(), gpu_state);
  return gpu_state.mps && !mps_.is_in_flux(gpu_state.gpu);
}

void Survey::account_for(const MonitoredGpu& gpu) {
  const GpuUuid& uuid = gpu.identity().uuid;
  const nvidia::Reading& reading = gpu.sample().memory;
  Findings& findings = findings_.at(uuid);

  Unclaimed unclaimed;
  for (const nvidia::GpuProcess& process : reading.processes) unclaimed[process.pid] = process;
  // While MPS comes or goes, its server and the probe are on the GPU under unknown PIDs.
  const Clock::time_point now = Clock::now();
  const bool mps_in_flux = mps_.is_in_flux(uuid);
  const auto has_left = [&](pid_t pid) { return !unclaimed.contains(pid); };
  if (std::erase_if(findings.listed_since,
                    [&](const auto& entry) { return has_left(entry.first); }) > 0 ||
      mps_in_flux) {
    expect_release(uuid);
  }
  std::erase_if(findings.unlisted, [&](const auto& entry) { return has_left(entry.first); });
  for (const auto& [pid, process] : unclaimed) findings.listed_since.emplace(pid, now);

  const std::optional<Bytes> server = claim(unclaimed, mps_.server_on(uuid).value_or(0));
  if (server > 0) findings.mps_memory = server;
  const Credit credit = credit_ledgers(uuid, unclaimed);
  Bytes unexplained = reading.used - credit.listed - credit.unlisted - server.value_or(0);

  findings.unmanaged.clear();
  findings.unmanaged_memory = 0;
  std::vector<ProgramStatus> unseen;
  Bytes all_unseen = 0;
  Bytes long_unseen = 0;                   // No dying process stays in the list for so long.
  int strangers = -credit.nameless_count;  // on the GPU, with no figure that we can take off
  for (const auto& [pid, process] : unclaimed) {
    const Bytes memory = process.memory;
    const UnlistedProcess* unlisted =
        process.may_be_several() ? nullptr : identify(pid, findings, !mps_in_flux);
    if (unlisted == nullptr || memory == 0) strangers += process.entries;
    if (unlisted == nullptr) {
      unseen.push_back({pid, memory});
      // A PID that all share says nothing of whose the memory is, or of how long it has been there.
      if (process.may_be_several()) continue;
      all_unseen += memory;
      if (!mps_in_flux && now - findings.listed_since.at(pid) > Residue::kSettleTime) {
        long_unseen += memory;
      }
      continue;
    }
    unexplained -= memory;
    RunningSlice* job = unlisted->job ? jobs_.find(*unlisted->job) : nullptr;
    if (job != nullptr) {
      job->escapes.push_back(
          {unlisted->process, uuid, memory, now - unlisted->first_seen > kEscapeTime});
    }
    if (const auto position = job != nullptr ? job->position_of(uuid) : std::nullopt) {
      Occupancy& occupancy = job->occupancy[*position];
      occupancy.used += memory;
      occupancy.held += memory;
      occupancy.peak = std::max(occupancy.peak, occupancy.used);
    } else {
      findings.unmanaged.push_back({pid, memory, user_name(unlisted->uid), unlisted->command});
      findings.unmanaged_memory += memory;
    }
  }

  if (server.value_or(0) == 0 && runs_mps_server(gpu)) {
    // With no figure for the server, its cost is what first turns up that is small enough.
    const Bytes rise = unexplained - findings.residue.lasting();
    if (!findings.mps_memory && rise > 0 && rise <= kLargestMpsServer) findings.mps_memory = rise;
    unexplained -= findings.mps_memory.value_or(0);
    strangers -= server ? 0 : 1;
  }
  const Bytes slack = kDriverSlack + credit.managed + (strangers > 0 ? 0 : credit.uncharged);
  findings.residue.observe(
      findings.residue.beyond_slack(unexplained, slack, all_unseen - credit.nameless),
      long_unseen - credit.nameless, now);

  // The rest may be ours under another name, so show only those that the lasting memory covers.
  Bytes covered = findings.residue.lasting();
  for (ProgramStatus& program : unseen) {
    if (program.memory_used == 0 || program.memory_used > covered) continue;
    covered -= program.memory_used;
    findings.unmanaged.push_back(std::move(program));
  }
  findings.foreign_mps =
      std::any_of(reading.processes.begin(), reading.processes.end(), [&](const auto& process) {
        return process.mps_client &&
               std::any_of(
                   findings.unmanaged.begin(), findings.unmanaged.end(),
                   [&](const auto& program) { return program.pid == process.pid && program.user; });
      });
}

// Null for a process that we cannot see, that is dying, or that is stuck.
Survey::UnlistedProcess* Survey::identify(pid_t pid, Findings& findings, bool may_add) {
  const auto process = in_host_pid_namespace() ? Process::find(pid) : std::nullopt;
  const auto known = findings.unlisted.find(pid);
  const bool is_new = known == findings.unlisted.end() || known->second.process != process;
  if (!process || (is_new && !may_add)) return nullptr;
  UnlistedProcess& unlisted = findings.unlisted[pid];
  if (is_new) {
    unlisted.exit.reset();
    unlisted = {*process, Clock::now(), read_particulars(*process), process->watch()};
    if (unlisted.handle) {
      unlisted.exit = loop_.when_readable(unlisted.handle.get(), [this, &unlisted] {
        unlisted.exit.reset();
        on_exit_();
      });
    }
  }
  if (unlisted.reading.valid()) {
    if (unlisted.reading.wait_for(is_new ? kProcPatience : 0ms) != std::future_status::ready) {
      return nullptr;
    }
    const Particulars particulars = unlisted.reading.get();
    if (!particulars.uid || particulars.command.empty()) return nullptr;
    unlisted.uid = *particulars.uid;
    unlisted.command = summarize_command(particulars.command);
    if (const RunningSlice* job = job_of(unlisted, particulars.environment))
      unlisted.job = job->slice().id;
  }
  return unlisted.command.empty() ? nullptr : &unlisted;
}

// On a thread, since these reads wait for a lock that a process stuck in the driver can hold.
std::future<Survey::Particulars> Survey::read_particulars(const Process& process) {
  // A dying process loses its environment and its command together, so the order matters.
  std::packaged_task<Particulars()> task([process] {
    return Particulars{process.environment(), process.uid(), process.command()};
  });
  auto reading = task.get_future();
  std::thread(std::move(task)).detach();
  return reading;
}

RunningSlice* Survey::job_of(const UnlistedProcess& unlisted, const Environment& environment) {
  RunningSlice* named = jobs_.in_directory(environment.get(ledger::kSliceVariable).value_or(""));
  if (named != nullptr && named->slice().uid == unlisted.uid) return named;
  constexpr int kMostGenerations = 256;
  std::optional<Process> ancestor = unlisted.process;
  for (int i = 0; ancestor && i < kMostGenerations; ++i, ancestor = parent_of(*ancestor)) {
    if (RunningSlice* job = jobs_.led_by(*ancestor)) return job;
  }
  return nullptr;
}

std::vector<GpuState> Survey::gpu_states() const {
  std::vector<GpuState> gpu_states;
  for (const MonitoredGpu& gpu : gpus_) {
    const nvidia::Reading& reading = gpu.sample().memory;
    const Findings& findings = findings_.at(gpu.identity().uuid);
    GpuState& gpu_state =
        gpu_states.emplace_back(GpuState{gpu.identity().uuid, gpu.identity().index, reading.total});
    gpu_state.unmanaged = findings.unmanaged_memory + findings.residue.lasting();
    gpu_state.usable = reading.total - reading.reserved - gpu_state.unmanaged;
    gpu_state.draining = findings.residue.passing();
    gpu_state.unsettled = !findings.residue.is_expected();
    gpu_state.fault = gpu.fault();
    gpu_state.mps_memory = findings.mps_memory;
    for (const RunningSlice& job : jobs_) {
      const auto position = job.position_of(gpu_state.gpu);
      if (!position) continue;
      const Slice& slice = job.slice();
      const Grant& grant = slice.grants[*position];
      const Bytes memory = job.memory_held(*position);
      gpu_state.tenants.push_back({slice.id, slice.uid, slice.mode, memory, job.compute_held(),
                                   slice.processes, slice.whole, memory - grant.memory});
    }
    gpu_state.exclusive = reading.compute_mode == nvidia::ComputeMode::kExclusiveProcess &&
                          !mps_.has_made_exclusive(gpu_state.gpu);
    mps_.describe(gpu.identity(), gpu_state);
    if (findings.foreign_mps && !gpu_state.mps && gpu_state.mps_problem.empty()) {
      gpu_state.mps_problem = "somebody else's MPS server is at work on it";
      gpu_state.mps_problem_may_pass = true;
    }
  }
  return gpu_states;
}

bool Survey::is_settled() const {
  return std::all_of(findings_.begin(), findings_.end(),
                     [](const auto& entry) { return entry.second.residue.passing() == 0; });
}

}  // namespace gpuslice
