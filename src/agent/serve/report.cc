#include "agent/serve/report.h"

#include <cmath>

#include "policy/offer.h"
#include "policy/time_shares.h"

namespace gpuslice {
namespace {

GpuIndex index_of(const GpuUuid& uuid, const MonitoredGpus& gpus) {
  const MonitoredGpu* gpu = gpus.find(uuid);
  return gpu != nullptr ? gpu->device().index : GpuIndex(-1);
}

// The PID that NVML gives the agent for a process. Where the list lacks the memory that the process
// is known to hold, its utilisation is under another PID, or not reported at all.
std::optional<pid_t> listed_pid(const ledger::ProcessUsage& process, std::size_t position,
                                const nvidia::Reading& reading) {
  for (const pid_t pid : {process.pid, static_cast<pid_t>(process.nvml_pid)}) {
    const auto found = std::ranges::find(reading.processes, pid, &nvidia::GpuProcess::pid);
    if (found == reading.processes.end() || found->may_be_several()) continue;
    if (found->memory > 0 || process.memory[position] == 0) return pid;
  }
  return std::nullopt;
}

auto has_context_on(std::size_t position) {
  return [position](const ledger::ProcessUsage& process) {
    return (process.context_mask >> position & 1) != 0;
  };
}

// Under MPS each process keeps the part that it started with, whatever has been set since and
// however many the job declared.
Percent compute_in_force(const RunningSlice& running, std::size_t position,
                         const GpuState& gpu_state) {
  const Slice& slice = running.slice();
  const Compute granted = slice.grants[position].compute;
  if (slice.mode == Mode::kIsolated) return {time_in_force(granted, gpu_state)};
  if (slice.is_a_schedulers())
    return {granted};  // A scheduler's tasks are given their percentages one by one.
  Compute sum = 0;
  int count = 0;
  for (const ledger::ProcessUsage& process : running.attached()) {
    if (!has_context_on(position)(process)) continue;
    sum += std::ranges::count(slice.earlier_processes, process.pid) != 0 ? slice.earlier_compute
                                                                         : granted;
    ++count;
  }
  sum += std::max(0, slice.processes - count) * granted;
  return {std::min(sum / slice.processes, kWholeGpu)};
}

std::optional<std::string> unless_empty(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional(text);
}

std::vector<pid_t> pids_of(const RunningSlice& running) {
  std::vector<pid_t> pids;
  const auto add = [&](pid_t pid) {
    if (pid > 0 && std::find(pids.begin(), pids.end(), pid) == pids.end()) pids.push_back(pid);
  };
  if (const Slice& slice = running.slice();
      slice.leader && slice.ends_with_its_command() && !running.has_ended()) {
    add(slice.leader->pid);
  }
  for (const ledger::ProcessUsage& process : running.attached()) add(process.pid);
  for (const Escape& escape : running.escapes) add(escape.process.pid);
  return pids;
}

void warn_about_grant(const RunningSlice& running, std::size_t position, GpuIndex index,
                      std::vector<std::string>& warnings) {
  constexpr Bytes kTolerance = 64 * kMiB;
  const Slice& slice = running.slice();
  const Grant& grant = slice.grants[position];
  if (const Bytes held = running.holding(position);
      !slice.is_unshared() && held > grant.memory + kTolerance) {
    warnings.push_back(fmt::format("it holds {} on GPU {}, which is over its limit of {}",
                                   format_size(held), index, format_size(grant.memory)));
  }
  const auto contexts = std::ranges::count_if(running.attached(), has_context_on(position));
  // A scheduler's tasks are given their percentages one by one.
  if (slice.thread_percentage() != 0 && !slice.is_a_schedulers() && contexts > slice.processes) {
    warnings.push_back(
        fmt::format("it has {} processes on GPU {} but declared {}, and MPS gives each {}% of the "
                    "SMs; use --processes",
                    contexts, index, slice.processes, slice.thread_percentage()));
  }
}

std::vector<std::string> enforcers_of(const RunningSlice& running, const MonitoredGpus& gpus) {
  const Slice& slice = running.slice();
  std::vector<std::string> names;
  if (slice.enforced() && !slice.is_unshared()) names.emplace_back("library");
  if (slice.mode == Mode::kOverlap && slice.enforced()) names.emplace_back("mps");
  if (running.is_capped_by_driver) names.emplace_back("driver");
  const GpuUuid& first = slice.grants.front().gpu;
  if (first.is_instance() && gpus.find(first) != nullptr) names.emplace_back("mig");
  return names;
}

std::vector<std::string> warnings_about(const RunningSlice& running, const MonitoredGpus& gpus) {
  const Slice& slice = running.slice();
  std::vector<std::string> warnings;
  if (!slice.incident.empty()) warnings.push_back(slice.incident);
  for (const Grant& grant : slice.grants) {
    if (gpus.find(grant.gpu) != nullptr) continue;
    warnings.push_back(fmt::format("its {} is no longer there", grant.gpu.text));
  }
  if (!slice.enforced()) return warnings;
  if (!running.why_no_driver_cap.empty()) {
    warnings.push_back("the driver does not keep its cap: " + running.why_no_driver_cap);
  }
  if (auto trouble = running.trouble_with_suspending()) warnings.push_back(std::move(*trouble));
  if (!running.usage().intact) {
    warnings.emplace_back("its ledger is damaged, so it cannot use CUDA; restart it");
  }
  if (running.ledger_is_removed) {
    warnings.emplace_back(
        "its ledger was removed, so its new processes cannot use CUDA until those that do have "
        "ended");
  }
  if (const ledger::Usage& usage = running.usage(); usage.mps_failures > 0) {
    warnings.push_back(fmt::format(
        "a process was refused CUDA because it could not attach to MPS{}",
        usage.last_mps_failure != 0 ? fmt::format(" (error {})", usage.last_mps_failure) : ""));
  }
  for (const Escape& escape : running.escapes) {
    if (!escape.confirmed) continue;
    warnings.push_back(
        fmt::format("process {} has escaped: it holds {} on GPU {} without the quota library",
                    escape.process.pid, escape.memory > 0 ? format_size(escape.memory) : "memory",
                    index_of(escape.gpu, gpus)));
  }
  for (std::size_t i = 0; i < slice.grants.size(); ++i) {
    warn_about_grant(running, i, index_of(slice.grants[i].gpu, gpus), warnings);
  }
  return warnings;
}

double in_milliseconds(double seconds) { return std::round(seconds * 1e3) / 1e3; }

void report_costs(const RunningSlice& running, std::size_t position, GrantStatus& gpu) {
  if (const ledger::GpuUsage& usage = running.usage().gpus[position]; usage.needed_memory > 0) {
    gpu.memory_refused = static_cast<Bytes>(usage.refused_memory);
    gpu.memory_needed = static_cast<Bytes>(usage.needed_memory);
  }
  if (position >= running.meter().gpus.size()) return;
  const protocol::Meter::Gpu& meter = running.meter().gpus[position];
  gpu.gpu_seconds = in_milliseconds(meter.gpu_seconds);
  gpu.used_gpu_seconds = in_milliseconds(meter.used_gpu_seconds);
  if (meter.busy_seconds) gpu.busy_seconds = in_milliseconds(*meter.busy_seconds);
}

}  // namespace

Timestamp started_at(const Slice& slice) {
  return static_cast<double>(std::chrono::microseconds(slice.id) / 1ms) / 1e3;
}

Timestamp timestamp_now() {
  return static_cast<double>(std::chrono::system_clock::now().time_since_epoch() / 1ms) / 1e3;
}

std::optional<Percent> compute_used(const RunningSlice& running, std::size_t position,
                                    const MonitoredGpus& gpus) {
  if (const auto paced = running.occupancy[position].compute_used) return Percent{*paced};
  const MonitoredGpu* gpu = gpus.find(running.slice().grants[position].gpu);
  if (gpu == nullptr || running.slice().mode == Mode::kOverlap || running.attached().empty()) {
    return std::nullopt;
  }
  const auto& by_process = gpu->sample().utilization_by_process;
  if (!by_process) return std::nullopt;
  int percent = 0;
  for (const ledger::ProcessUsage& process : running.attached()) {
    if ((process.context_mask >> position & 1) == 0) continue;
    const std::optional<pid_t> pid = listed_pid(process, position, gpu->sample().memory);
    if (!pid) return std::nullopt;
    const auto found = by_process->find(*pid);
    if (found != by_process->end()) percent += found->second;
  }
  return Percent{std::min(percent, 100) * (kWholeGpu / 100)};
}

SliceStatus report_slice(const RunningSlice& running, const MonitoredGpus& gpus,
                         const UserNames& names, std::span<const GpuState> gpu_states) {
  const Slice& slice = running.slice();
  SliceStatus status{.name = slice.name,
                     .user = names.of(slice.uid),
                     .state = running.state(),
                     .mode = slice.mode,
                     .mode_reason = slice.mode_reason,
                     .burst = slice.burst,
                     .processes = slice.processes,
                     .pids = pids_of(running),
                     .command = slice.command,
                     .started = started_at(slice),
                     .lease = slice.lease ? std::optional(slice.key) : std::nullopt,
                     .fingerprint = unless_empty(slice.fingerprint),
                     .labels = slice.labels,
                     .warnings = warnings_about(running, gpus)};
  status.priority = slice.priority;
  status.suspendable = slice.suspendable;
  if (slice.suspend_idle)
    status.suspend_idle_seconds = std::chrono::duration<double>(*slice.suspend_idle).count();
  status.memory_on_host = running.holds_room() ? 0 : running.memory_charged();
  status.suspensions = running.suspensions();
  status.suspended_seconds = in_milliseconds(running.suspended_seconds());
  status.id = slice.id;
  status.uid = slice.uid;
  status.family = slice.family;
  if (running.was_stopped()) status.stopped = true;
  status.exit_status = running.meter().exit_status;
  if (const auto left = running.seconds_left()) status.seconds_left = in_milliseconds(*left);
  status.enforced_by = enforcers_of(running, gpus);
  for (std::size_t i = 0; i < slice.grants.size(); ++i) {
    const Grant& grant = slice.grants[i];
    const SliceOccupancy& found = running.occupancy[i];
    GrantStatus& gpu = status.gpus.emplace_back(GrantStatus{
        grant.gpu, index_of(grant.gpu, gpus), grant.memory,
        running.usage().intact && running.holds_room() ? found.used : found.held, found.peak,
        static_cast<std::int64_t>(
            std::min<std::uint64_t>(running.usage().gpus[i].refusals, INT64_MAX))});
    if (grant.compute != 0 && slice.enforced()) gpu.compute_limit = Percent{grant.compute};
    gpu.compute_used = compute_used(running, i, gpus);
    const auto gpu_state = std::ranges::find(gpu_states, grant.gpu, &GpuState::gpu);
    if (gpu.compute_limit && gpu_state != gpu_states.end() && running.holds_room())
      gpu.compute_in_force = compute_in_force(running, i, *gpu_state);
    if (const auto in_force = gpu.other_compute_in_force();
        in_force && slice.mode == Mode::kIsolated) {
      status.warnings.push_back(
          fmt::format("beside the MPS server on GPU {} it can count on only {} of the time",
                      gpu.index, format_compute(*in_force)));
    }
    const std::uint64_t held_ms = running.usage().gpus[i].held_ns / 1'000'000;
    gpu.held_seconds = static_cast<double>(held_ms) / 1e3;
    report_costs(running, i, gpu);
  }
  return status;
}

SliceStatus report_vacancy(const Vacancy& vacancy, const MonitoredGpus& gpus,
                           const UserNames& names, const Loop& loop) {
  const Slice& slice = vacancy.slice;
  const std::chrono::duration<double> left = vacancy.until - loop.now();
  SliceStatus status{.name = slice.name,
                     .user = names.of(slice.uid),
                     .state = SliceState::kKept,
                     .mode = slice.mode,
                     .mode_reason = slice.mode_reason,
                     .burst = slice.burst,
                     .processes = slice.processes,
                     .command = slice.command,
                     .started = started_at(slice),
                     .priority = slice.priority,
                     .id = slice.id,
                     .uid = slice.uid,
                     .seconds_left = in_milliseconds(std::max(0.0, left.count()))};
  for (const Grant& grant : slice.grants) {
    GrantStatus& gpu =
        status.gpus.emplace_back(GrantStatus{grant.gpu, index_of(grant.gpu, gpus), grant.memory});
    if (grant.compute != 0) gpu.compute_limit = Percent{grant.compute};
  }
  return status;
}

void hide_arguments(Status& status, uid_t reader, const UserNames& names) {
  const auto is_readers = [number = std::to_string(reader),
                           name = names.of(reader)](const std::optional<std::string>& user) {
    return user == name || user == number;
  };
  for (SliceStatus& slice : status.slices) {
    // A scheduler's command only says what it asked for.
    if (!is_readers(slice.user) && !slice.lease) slice.command = without_arguments(slice.command);
  }
  for (GpuStatus& gpu : status.gpus) {
    for (ProgramStatus& program : gpu.unmanaged) {
      if (program.command && !is_readers(program.user))
        program.command = without_arguments(*program.command);
    }
  }
}

std::vector<GpuStatus> report_gpus(const MonitoredGpus& gpus, const Survey& survey,
                                   const Enforcer& enforcer, RunningSlices& slices) {
  const std::vector<GpuState> gpu_states = survey.gpu_states();
  std::vector<GpuStatus> statuses;
  for (const MonitoredGpu& gpu : gpus) {
    const GpuState& gpu_state = state_of(gpu.device().uuid, gpu_states);
    GpuStatus& status =
        statuses.emplace_back(GpuStatus{.uuid = gpu_state.gpu,
                                        .index = gpu_state.index,
                                        .minor = gpu.device().minor,
                                        .name = gpu.device().name,
                                        .memory_total = gpu_state.total,
                                        .memory_usable = usable_memory(gpu_state),
                                        .memory_unmanaged = gpu_state.unmanaged,
                                        .compute_granted = {gpu_state.sum(&Tenant::compute)},
                                        .healthy = gpu_state.fault.empty(),
                                        .problem = unless_empty(gpu_state.fault),
                                        .unmanaged = survey.unmanaged(gpu.device()),
                                        .drained = gpu_state.drained});
    status.mig = gpu.device().mig;
    status.memory_left_to_host = survey.left_to_host(gpu.device());
    status.compute_capability = unless_empty(gpu.device().compute_capability);
    status.driver_version = unless_empty(gpu.device().driver_version);
    status.cuda_version = unless_empty(gpu.device().cuda_version);
    status.pci_bus_id = unless_empty(gpu.device().pci_bus_id);
    enforcer.report(gpu_state, status);
    for (const RunningSlice& running : slices) {
      if (const auto position = running.position_of(gpu_state.gpu);
          position && running.holds_room()) {
        status.memory_granted += running.slice().grants[*position].memory;
      }
    }
    for (const Vacancy& vacancy : slices.vacancies()) {
      for (const Grant& grant : vacancy.slice.grants) {
        if (grant.gpu == gpu_state.gpu) status.memory_granted += grant.memory;
      }
    }
    if (status.healthy && !status.drained && !gpu_state.taken_whole()) {
      status.memory_free =
          std::max<Bytes>(0, status.memory_usable - gpu_state.sum(&Tenant::memory));
    }
    if (const auto busy = gpu.sample().utilization) {
      status.time_busy = Percent{*busy * (kWholeGpu / 100)};
    }
  }
  return statuses;
}

}  // namespace gpuslice
