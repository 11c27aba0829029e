#include "agent/observe/survey.h"

#include "policy/vacancy.h"

namespace gpuslice {
namespace {

// A process that calls exec leaves its ledger a moment before NVML stops listing it.
constexpr Milliseconds kEscapeTime = 1500ms;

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

Survey::Survey(Loop& loop, Awaited& awaited, MonitoredGpus& gpus, RunningSlices& slices,
               const Enforcer& enforcer, const Drains& drains, UserNames& names, Callback on_exit)
    : loop_(loop),
      awaited_(awaited),
      gpus_(gpus),
      slices_(slices),
      enforcer_(enforcer),
      drains_(drains),
      names_(names),
      on_exit_(std::move(on_exit)) {}

void Survey::take(bool with_utilization, Completion done) {
  for (MonitoredGpu& gpu : gpus_) {
    if (const GpuUuid& uuid = gpu.device().uuid; !findings_.contains(uuid)) {
      findings_.emplace(
          uuid, Findings{{loop_, awaited_, slices_, names_, on_exit_}, Residue(loop_.now())});
    }
    gpu.begin_read(with_utilization, awaited_);
  }
  awaited_.then([this, done = std::move(done)] {
    if (const Failure failure = failure_of([this] { match_ledgers(); })) return done(failure);
    awaited_.then([this, done] { done(failure_of([this] { account_for_the_rest(); })); });
  });
}

void Survey::expect_release(const GpuUuid& gpu) {
  if (findings_.contains(gpu)) findings_.at(gpu).residue.expect_release(loop_.now());
}

void Survey::match_ledgers() {
  for (MonitoredGpu& gpu : gpus_) gpu.finish_read();
  // Ledgers second: a process joins its ledger before NVML lists it.
  for (RunningSlice& running : slices_) running.read_ledger();
  for (const MonitoredGpu& gpu : gpus_) match_ledgers_on(gpu);
}

void Survey::match_ledgers_on(const MonitoredGpu& gpu) {
  const GpuUuid& uuid = gpu.device().uuid;
  Findings& findings = findings_.at(uuid);
  Unclaimed& unclaimed = findings.unclaimed;
  unclaimed.clear();
  for (const nvidia::GpuProcess& process : gpu.sample().memory.processes) {
    unclaimed[process.pid] = process;
  }
  findings.footprint = enforcer_.footprint_on(uuid);
  const auto has_left = [&](const auto& entry) { return !unclaimed.contains(entry.first); };
  if (std::erase_if(findings.unclaimed_since, has_left) > 0 || findings.footprint.in_flux) {
    expect_release(uuid);
  }
  for (const auto& [pid, process] : unclaimed) findings.unclaimed_since.emplace(pid, loop_.now());

  findings.server = claim(unclaimed, findings.footprint.server.value_or(0));
  if (findings.server > 0) findings.mps_memory = findings.server;
  findings.credit = credit_ledgers(uuid, unclaimed);
  // A job's process that dies between the two readings is still listed, and has left its ledger.
  for (auto& [pid, since] : findings.unclaimed_since) {
    const bool is_unclaimed = unclaimed.contains(pid);
    if (is_unclaimed && !since) expect_release(uuid);
    since = is_unclaimed ? std::optional(since.value_or(loop_.now())) : std::nullopt;
  }

  std::vector<pid_t> rest;
  for (const auto& [pid, process] : unclaimed) {
    if (!process.may_be_several()) rest.push_back(pid);
  }
  findings.unlisted.keep_only(rest, !findings.footprint.in_flux);
}

// Takes the ledgers' processes out of `unclaimed`, and returns how much memory is theirs.
//
// A job in a container and the agent may know one process by two numbers, since newer drivers give
// each caller the PIDs of its own namespace. So the kernel's word to us comes first. The process's
// own claim serves where both get the host's PIDs and the agent is in a container.
Survey::Credit Survey::credit_ledgers(const GpuUuid& gpu, Unclaimed& unclaimed) {
  std::map<const ledger::ProcessUsage*, std::optional<Bytes>> figures;
  for (const RunningSlice& running : slices_) {
    if (!running.position_of(gpu)) continue;
    for (const auto& process : running.attached())
      figures[&process] = claim(unclaimed, process.pid);
  }

  Credit theirs;
  for (RunningSlice& running : slices_) {
    const auto position = running.position_of(gpu);
    if (!position) continue;
    Credit own;
    Bytes without_context = 0;  // A context is charged for as soon as the driver begins on it.
    for (const ledger::ProcessUsage& process : running.attached()) {
      const bool has_context =
          running.usage().intact && (process.context_mask >> *position & 1) != 0;
      const Bytes charge =
          running.usage().intact ? static_cast<Bytes>(process.memory[*position]) : 0;
      std::optional<Bytes> figure = figures.at(&process);
      if (!figure && has_context) figure = claim(unclaimed, static_cast<pid_t>(process.nvml_pid));
      if (figure > 0) {
        own.listed += *figure;
        own.managed += std::max<Bytes>(charge - *figure, 0);
        continue;
      }
      own.unlisted += charge;
      without_context += has_context ? 0 : charge;
      own.uncharged += has_context ? kUnchargedPerProcess : 0;
      own.nameless += figure ? 0 : charge;
      theirs.nameless_count += !figure && has_context ? 1 : 0;
    }
    running.occupancy[*position].held = own.listed;
    // Beyond NVML's figures, a job is given credit only for what it has been granted.
    Bytes room = std::max<Bytes>(running.believable(*position) - own.listed, 0);
    const auto allow = [&](Bytes wanted) {
      const Bytes allowed = std::min(room, wanted);
      room -= allowed;
      return allowed;
    };
    const Bytes room_at_first = room;
    theirs.listed += own.listed;
    theirs.nameless += std::min(own.nameless, room);
    theirs.unlisted += allow(own.unlisted);
    theirs.managed += allow(own.managed);
    theirs.uncharged += allow(own.uncharged);
    const Bytes unproven = room_at_first - room;
    theirs.fresh += unproven - running.occupancy[*position].unproven.observe(
                                   std::max<Bytes>(unproven - without_context, 0), loop_.now(),
                                   running.usage().gpus[*position].turnover);
  }
  return theirs;
}

void Survey::account_for_the_rest() {
  for (RunningSlice& running : slices_) running.escapes.clear();
  for (const MonitoredGpu& gpu : gpus_) account_for_the_rest_on(gpu);
  for (RunningSlice& running : slices_) {
    running.claim_own_mps_servers();
    running.was_surveyed = std::ranges::all_of(running.slice().grants, [&](const Grant& grant) {
      const MonitoredGpu* gpu = gpus_.find(grant.gpu);
      return gpu != nullptr && gpu->has_answered() && !findings_.at(grant.gpu).footprint.in_flux;
    });
  }
}

void Survey::put_down_to_its_owner(const UnlistedProcess& unlisted, const GpuUuid& gpu,
                                   Bytes memory) {
  RunningSlice* running = unlisted.slice ? slices_.find(*unlisted.slice) : nullptr;
  if (running != nullptr) {
    // With no ledger to look in, there is no telling that it lacks the library.
    const bool is_confirmed = running->ledger() && loop_.since(unlisted.first_seen) > kEscapeTime;
    running->escapes.push_back(
        {unlisted.process, gpu, memory, is_confirmed, unlisted.has_lost_the_library});
  }
  if (const auto position = running != nullptr ? running->position_of(gpu) : std::nullopt) {
    SliceOccupancy& occupancy = running->occupancy[*position];
    occupancy.used += memory;
    occupancy.held += memory;
    occupancy.peak = std::max(occupancy.peak, occupancy.used);
  } else {
    Findings& findings = findings_.at(gpu);
    findings.unmanaged.push_back(
        {unlisted.process.pid, memory, names_.of(unlisted.uid), unlisted.command});
    findings.unmanaged_memory += memory;
  }
}

void Survey::account_for_the_rest_on(const MonitoredGpu& gpu) {
  const nvidia::Reading& reading = gpu.sample().memory;
  Findings& findings = findings_.at(gpu.device().uuid);
  const Credit& credit = findings.credit;
  const std::optional<Bytes>& server = findings.server;
  Bytes unexplained = reading.used - credit.listed - credit.unlisted - server.value_or(0);

  findings.unmanaged.clear();
  findings.unmanaged_memory = 0;
  std::vector<ProgramStatus> unseen;
  Bytes all_unseen = 0;
  Bytes long_unseen = 0;                    // No dying process stays in the list for so long.
  int figureless = -credit.nameless_count;  // others on the GPU, with no figure to take off
  for (const auto& [pid, process] : findings.unclaimed) {
    const UnlistedProcess* unlisted = findings.unlisted.find(pid);
    if (unlisted == nullptr || process.memory == 0) figureless += process.entries;
    if (unlisted != nullptr) {
      unexplained -= process.memory;
      put_down_to_its_owner(*unlisted, gpu.device().uuid, process.memory);
      continue;
    }
    unseen.push_back({pid, process.memory});
    // A PID that all share says nothing of whose the memory is, or of how long it has been there.
    if (process.may_be_several()) continue;
    all_unseen += process.memory;
    if (!findings.footprint.in_flux && loop_.since(findings.unclaimed_since.at(pid).value_or(
                                           loop_.now())) > Residue::kSettleTime) {
      long_unseen += process.memory;
    }
  }

  if (server.value_or(0) == 0 && findings.footprint.has_server) {
    // With no figure for the server, its cost is what first turns up that is small enough.
    const Bytes rise = unexplained - findings.residue.lasting();
    if (!findings.mps_memory && rise > 0 && rise <= kLargestMpsServer) findings.mps_memory = rise;
    unexplained -= findings.mps_memory.value_or(0);
    figureless -= server ? 0 : 1;
  }
  const Bytes slack = kDriverSlack + credit.managed + (figureless > 0 ? 0 : credit.uncharged);
  if (gpu.has_answered()) {
    findings.residue.bound(unexplained + reading.moved + credit.fresh - slack);
    findings.residue.observe(
        findings.residue.beyond_slack(unexplained, slack, all_unseen - credit.nameless),
        long_unseen - credit.nameless, loop_.now());
  } else {  // An old reading is no proof that the memory of those who have died since is free.
    findings.residue.expect_release(loop_.now());
  }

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

std::vector<GpuState> Survey::gpu_states() const {
  std::vector<GpuState> gpu_states;
  for (const MonitoredGpu& gpu : gpus_) {
    const Device& device = gpu.device();
    const nvidia::Reading& reading = gpu.sample().memory;
    const Findings& findings = findings_.at(device.uuid);
    GpuState& gpu_state =
        gpu_states.emplace_back(GpuState{device.uuid, device.index, reading.total});
    gpu_state.unmanaged = findings.unmanaged_memory + findings.residue.lasting();
    gpu_state.usable = reading.total - reading.reserved - gpu_state.unmanaged;
    gpu_state.draining = findings.residue.draining();
    gpu_state.unsettled = !findings.residue.is_expected();
    gpu_state.fault = gpu.fault();
    gpu_state.mps_memory = findings.mps_memory;
    gpu_state.exclusive = reading.compute_mode == nvidia::ComputeMode::kExclusiveProcess;
    for (const RunningSlice& running : slices_) {
      if (const auto position = running.position_of(device.uuid)) {
        gpu_state.tenants.push_back(running.as_tenant(*position));
      }
    }
    for (const Vacancy& vacancy : slices_.vacancies()) occupy_with(vacancy.slice, gpu_state);
    drains_.describe(gpu_state);
    enforcer_.describe(device, gpu_state);
    if (findings.foreign_mps && !gpu_state.mps && gpu_state.mps_problem.empty()) {
      gpu_state.mps_problem = "somebody else's MPS server is at work on it";
      gpu_state.mps_problem_may_pass = true;
    }
  }
  return gpu_states;
}

bool Survey::is_settled() const {
  return std::all_of(findings_.begin(), findings_.end(),
                     [](const auto& entry) { return entry.second.residue.draining() == 0; });
}

}  // namespace gpuslice
