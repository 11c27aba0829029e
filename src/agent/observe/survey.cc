#include "agent/observe/survey.h"

#include "policy/offer.h"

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

// What one compute instance's jobs hold beyond its part, the others cannot have.
void share_overdrafts(const std::vector<const MonitoredGpu*>& sharers,
                      std::vector<GpuState>& gpu_states) {
  const auto overdraft_on = [&](const MonitoredGpu* gpu) {
    const GpuState& gpu_state = state_of(gpu->device().uuid, gpu_states);
    return std::max<Bytes>(0, gpu_state.sum(&Tenant::memory) - usable_memory(gpu_state));
  };
  Bytes all = 0;
  for (const MonitoredGpu* gpu : sharers) all += overdraft_on(gpu);
  for (const MonitoredGpu* gpu : sharers) {
    const Bytes others = all - overdraft_on(gpu);
    GpuState& gpu_state = state_of(gpu->device().uuid, gpu_states);
    gpu_state.unmanaged += others;
    gpu_state.usable -= others;
  }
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
  for (auto& [name, findings] : findings_) findings.devices.clear();
  for (MonitoredGpu& gpu : gpus_) {
    const std::string name = gpu.device().memory_name();
    if (!findings_.contains(name)) {
      findings_.emplace(
          name, Findings{{loop_, awaited_, slices_, names_, on_exit_}, Residue(loop_.now())});
    }
    findings_.at(name).devices.push_back(&gpu);
    findings_.at(name).servers.try_emplace(gpu.device().uuid);
    gpu.begin_read(with_utilization, awaited_);
  }
  awaited_.then([this, done = std::move(done)] {
    if (const Failure failure = failure_of([this] { match_ledgers(); })) return done(failure);
    awaited_.then([this, done] { done(failure_of([this] { account_for_the_rest(); })); });
  });
}

void Survey::expect_release(const GpuUuid& gpu) {
  const MonitoredGpu* found = gpus_.find(gpu);
  const auto findings = findings_.find(found != nullptr ? found->device().memory_name() : "");
  if (findings != findings_.end()) findings->second.residue.expect_release(loop_.now());
}

std::optional<std::size_t> Survey::Findings::position_in(const RunningSlice& running) const {
  for (const MonitoredGpu* gpu : devices) {
    if (const auto position = running.position_of(gpu->device().uuid)) return position;
  }
  return std::nullopt;
}

// Each compute instance has the totals of all, and its own list of processes.
nvidia::Reading Survey::reading_of(const Findings& findings) const {
  const MonitoredGpu& first = *findings.devices.front();
  nvidia::Reading reading = first.sample().memory;
  for (const MonitoredGpu* gpu : std::span(findings.devices).subspan(1)) {
    const nvidia::Reading& other = gpu->sample().memory;
    const Bytes most = std::max(reading.used + reading.moved, other.used + other.moved);
    reading.used = std::min(reading.used, other.used);
    reading.moved = most - reading.used;
    std::ranges::copy(other.processes, std::back_inserter(reading.processes));
  }
  if (const auto reserve = left_to_host(first.device())) {
    // What the host's programs have beyond their reserve is like an unmanaged program's on any GPU.
    reading.reserved = *reserve;
    reading.used = std::max(reading.used, reading.used_on_host - *reserve);
  }
  return reading;
}

std::optional<Bytes> Survey::left_to_host(const Device& device) const {
  if (device.memory_kind != MemoryKind::kHosts) return std::nullopt;
  const Bytes total = gpus_.find(device.uuid)->sample().memory.total;
  return std::min(total, host_reserve_.value_or(total / 8));
}

std::vector<ProgramStatus> Survey::unmanaged(const Device& device) const {
  const Findings& findings = findings_.at(device.memory_name());
  if (findings.devices.front()->device() != device) return {};
  return findings.unmanaged;
}

void Survey::match_ledgers() {
  for (MonitoredGpu& gpu : gpus_) gpu.finish_read();
  // Ledgers second: a process joins its ledger before NVML lists it.
  for (RunningSlice& running : slices_) running.read_ledger();
  for (auto& [name, findings] : findings_) {
    if (!findings.devices.empty()) match_ledgers_on(findings);
  }
}

void Survey::match_ledgers_on(Findings& findings) {
  findings.reading = reading_of(findings);
  Unclaimed& unclaimed = findings.unclaimed;
  unclaimed.clear();
  for (const nvidia::GpuProcess& process : findings.reading.processes) {
    unclaimed[process.pid] = process;
  }
  findings.in_flux = false;
  for (const MonitoredGpu* gpu : findings.devices) {
    const Footprint footprint = enforcer_.footprint_on(gpu->device().uuid);
    findings.servers.at(gpu->device().uuid).footprint = footprint;
    findings.in_flux = findings.in_flux || footprint.in_flux;
  }
  const auto has_left = [&](const auto& entry) { return !unclaimed.contains(entry.first); };
  if (std::erase_if(findings.unclaimed_since, has_left) > 0 || findings.in_flux) {
    findings.residue.expect_release(loop_.now());
  }
  for (const auto& [pid, process] : unclaimed) findings.unclaimed_since.emplace(pid, loop_.now());

  for (const MonitoredGpu* gpu : findings.devices) {
    Server& server = findings.servers.at(gpu->device().uuid);
    server.listed = claim(unclaimed, server.footprint.server.value_or(0));
    if (server.listed > 0) server.memory = server.listed;
  }
  findings.credit = credit_ledgers(findings);
  // A job's process that dies between the two readings is still listed, and has left its ledger.
  for (auto& [pid, since] : findings.unclaimed_since) {
    const bool is_unclaimed = unclaimed.contains(pid);
    if (is_unclaimed && !since) findings.residue.expect_release(loop_.now());
    since = is_unclaimed ? std::optional(since.value_or(loop_.now())) : std::nullopt;
  }

  std::vector<pid_t> rest;
  for (const auto& [pid, process] : unclaimed) {
    if (!process.may_be_several()) rest.push_back(pid);
  }
  findings.unlisted.keep_only(rest, !findings.in_flux);
}

// Takes the ledgers' processes out of `unclaimed`, and returns how much memory is theirs.
//
// A job in a container and the agent may know one process by two numbers, since newer drivers give
// each caller the PIDs of its own namespace. So the kernel's word to us comes first. The process's
// own claim serves where both get the host's PIDs and the agent is in a container.
Survey::Credit Survey::credit_ledgers(Findings& findings) {
  Unclaimed& unclaimed = findings.unclaimed;
  std::map<const ledger::ProcessUsage*, std::optional<Bytes>> figures;
  for (const RunningSlice& running : slices_) {
    if (!findings.position_in(running)) continue;
    for (const auto& process : running.attached())
      figures[&process] = claim(unclaimed, process.pid);
  }

  Credit theirs;
  for (RunningSlice& running : slices_) {
    const auto position = findings.position_in(running);
    if (!position) continue;
    Credit own;
    Bytes without_context = 0;  // A context is charged for as soon as the driver begins on it.
    for (const ledger::ProcessUsage& process : running.attached()) {
      const bool has_context =
          running.usage().intact && (process.context_mask >> *position & 1) != 0;
      // A suspended process keeps its charge, which explains nothing that is on the GPU. While it
      // moves, the charge is as doubtful as one that the driver has yet to allocate.
      const ledger::Stance stance = process.answer.stance;
      const bool is_away = stance == ledger::Stance::kAway;
      const bool is_moving =
          stance == ledger::Stance::kLeaving || stance == ledger::Stance::kReturning;
      const Bytes charge =
          running.usage().intact && !is_away ? static_cast<Bytes>(process.memory[*position]) : 0;
      std::optional<Bytes> figure = figures.at(&process);
      if (!figure && has_context) figure = claim(unclaimed, static_cast<pid_t>(process.nvml_pid));
      if (figure > 0) {
        own.listed += *figure;
        own.managed += std::max<Bytes>(charge - *figure, 0);
        without_context += is_moving ? std::max<Bytes>(charge - *figure, 0) : 0;
        continue;
      }
      if (is_away) continue;
      own.unlisted += charge;
      without_context += has_context && !is_moving ? 0 : charge;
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
  for (auto& [name, findings] : findings_) {
    if (!findings.devices.empty()) account_for_the_rest_on(findings);
  }
  for (RunningSlice& running : slices_) {
    running.claim_own_mps_servers();
    running.was_surveyed = std::ranges::all_of(running.slice().grants, [&](const Grant& grant) {
      const MonitoredGpu* gpu = gpus_.find(grant.gpu);
      return gpu != nullptr && gpu->has_answered() &&
             !findings_.at(gpu->device().memory_name()).in_flux;
    });
  }
}

void Survey::put_down_to_its_owner(const UnlistedProcess& unlisted, Findings& findings,
                                   Bytes memory) {
  RunningSlice* running = unlisted.slice ? slices_.find(*unlisted.slice) : nullptr;
  const auto position = running != nullptr ? findings.position_in(*running) : std::nullopt;
  if (running != nullptr) {
    const GpuUuid& gpu =
        position ? running->slice().grants[*position].gpu : findings.devices.front()->device().uuid;
    // With no ledger to look in, there is no telling that it lacks the library.
    const bool is_confirmed = running->ledger() && loop_.since(unlisted.first_seen) > kEscapeTime;
    running->escapes.push_back(
        {unlisted.process, gpu, memory, is_confirmed, unlisted.has_lost_the_library});
  }
  if (position) {
    SliceOccupancy& occupancy = running->occupancy[*position];
    occupancy.used += memory;
    occupancy.held += memory;
    occupancy.peak = std::max(occupancy.peak, occupancy.used);
  } else {
    findings.unmanaged.push_back(
        {unlisted.process.pid, memory, names_.of(unlisted.uid), unlisted.command});
    findings.unmanaged_memory += memory;
  }
}

void Survey::account_for_the_rest_on(Findings& findings) {
  const nvidia::Reading& reading = findings.reading;
  const Credit& credit = findings.credit;
  Bytes unexplained = reading.used - credit.listed - credit.unlisted;
  for (const MonitoredGpu* gpu : findings.devices) {
    unexplained -= findings.servers.at(gpu->device().uuid).listed.value_or(0);
  }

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
      put_down_to_its_owner(*unlisted, findings, process.memory);
      continue;
    }
    unseen.push_back({pid, process.memory});
    // A PID that all share says nothing of whose the memory is, or of how long it has been there.
    if (process.may_be_several()) continue;
    all_unseen += process.memory;
    if (!findings.in_flux && loop_.since(findings.unclaimed_since.at(pid).value_or(loop_.now())) >
                                 Residue::kSettleTime) {
      long_unseen += process.memory;
    }
  }

  for (const MonitoredGpu* gpu : findings.devices) {
    Server& server = findings.servers.at(gpu->device().uuid);
    if (server.listed.value_or(0) != 0 || !server.footprint.has_server) continue;
    // With no figure for the server, its cost is what first turns up that is small enough.
    const Bytes rise = unexplained - findings.residue.lasting();
    if (!server.memory && rise > 0 && rise <= kLargestMpsServer) server.memory = rise;
    unexplained -= server.memory.value_or(0);
    figureless -= server.listed ? 0 : 1;
  }
  const Bytes slack = kDriverSlack + credit.managed + (figureless > 0 ? 0 : credit.uncharged);
  if (findings.has_answered()) {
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
  // Where freed memory can stay counted, what lasts in nobody's name is there for the taking.
  const bool is_stale =
      findings.devices.front()->device().memory_kind == MemoryKind::kNumaNode && figureless <= 0;
  findings.unmanaged_memory += findings.residue.lasting() - (is_stale ? covered : 0);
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
    const Findings& findings = findings_.at(device.memory_name());
    const nvidia::Reading& reading = findings.reading;
    const Fraction part = device.part_of_memory;
    GpuState& gpu_state =
        gpu_states.emplace_back(GpuState{device.uuid, device.index, part.of(reading.total)});
    if (device.mig) gpu_state.parent = device.mig->parent;
    gpu_state.has_hosts_memory = device.memory_kind == MemoryKind::kHosts;
    gpu_state.unmanaged = part.of(findings.unmanaged_memory);
    gpu_state.usable = part.of(reading.total - reading.reserved) - gpu_state.unmanaged;
    gpu_state.draining = findings.residue.draining();
    gpu_state.unsettled = !findings.residue.is_expected();
    gpu_state.fault = gpu.fault();
    gpu_state.mps_memory = findings.servers.at(device.uuid).memory;
    gpu_state.exclusive = reading.compute_mode == nvidia::ComputeMode::kExclusiveProcess;
    for (const RunningSlice& running : slices_) {
      if (const auto position = running.position_of(device.uuid)) {
        const Tenant tenant = running.as_tenant(*position);
        if (running.holds_room() || tenant.memory > 0) gpu_state.tenants.push_back(tenant);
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
  for (const auto& [name, findings] : findings_) {
    if (findings.devices.size() > 1) share_overdrafts(findings.devices, gpu_states);
  }
  return gpu_states;
}

bool Survey::is_settled() const {
  return std::all_of(findings_.begin(), findings_.end(), [](const auto& entry) {
    return entry.second.devices.empty() || entry.second.residue.draining() == 0;
  });
}

}  // namespace gpuslice
