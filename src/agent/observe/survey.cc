#include "agent/observe/survey.h"

#include <thread>

#include "client/job.h"

namespace gpuslice {
namespace {

// A busy driver can hold NVML up for a second or two while it makes or destroys a context.
constexpr Milliseconds kNvmlPatience = 4s;
// A process that calls exec leaves its ledger a moment before NVML stops listing it.
constexpr Milliseconds kEscapeTime = 1500ms;
constexpr Milliseconds kProcPatience = 250ms;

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

// Takes the ledgers' processes out of `unclaimed`, and returns how much memory is theirs. For one
// that NVML lists under no PID that we know, as happens in a container, that is what it is charged.
Survey::Credit Survey::credit_ledgers(const GpuUuid& gpu, std::map<pid_t, Bytes>& unclaimed) {
  Credit theirs;
  for (RunningSlice& job : jobs_) {
    const auto position = job.position_of(gpu);
    if (!position) continue;
    Bytes listed = 0;
    Bytes unlisted = 0;
    for (const ledger::ProcessUsage& process : job.attached()) {
      const bool knows_pid = job.usage().intact && process.nvml_pid != 0;
      const auto entry =
          unclaimed.extract(knows_pid ? static_cast<pid_t>(process.nvml_pid) : process.pid);
      if (entry && entry.mapped() > 0) {
        listed += entry.mapped();
      } else if (job.usage().intact) {
        unlisted += static_cast<Bytes>(process.memory[*position]);
      }
    }
    job.occupancy[*position].held = listed;
    theirs.listed += listed;
    theirs.unlisted += std::min(unlisted, job.believable(*position));
  }
  return theirs;
}

void Survey::account_for(const MonitoredGpu& gpu) {
  const GpuUuid& uuid = gpu.identity().uuid;
  const nvidia::Reading& reading = gpu.sample().memory;
  Findings& findings = findings_.at(uuid);

  std::map<pid_t, Bytes> unclaimed;
  for (const nvidia::GpuProcess& process : reading.processes) {
    unclaimed[process.pid] = process.memory;
  }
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
  for (const auto& [pid, memory] : unclaimed) findings.listed_since.emplace(pid, now);

  const auto [listed, unlisted] = credit_ledgers(uuid, unclaimed);
  Bytes unexplained = reading.used - listed - unlisted;
  if (const auto server = mps_.server_on(uuid); server && unclaimed.contains(*server)) {
    findings.mps_memory = unclaimed.extract(*server).mapped();
    unexplained -= *findings.mps_memory;
  }

  findings.unmanaged.clear();
  findings.unmanaged_memory = 0;
  std::vector<ProgramStatus> unseen;
  Bytes long_unseen = 0;  // No dying process stays in the list for so long.
  for (const auto& [pid, memory] : unclaimed) {
    const UnlistedProcess* unlisted = identify(pid, findings, !mps_in_flux);
    if (unlisted == nullptr) {
      unseen.push_back({pid, memory});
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
  findings.residue.observe(unexplained, long_unseen - unlisted, now);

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
