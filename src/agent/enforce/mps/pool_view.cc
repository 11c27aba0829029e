// What the pool says about itself.
#include "agent/enforce/mps/pool.h"

namespace gpuslice {

const MpsPool::Group* MpsPool::group_on(const GpuUuid& gpu) const {
  for (const Group& group : groups_) {
    if (std::binary_search(group.gpus.begin(), group.gpus.end(), gpu)) return &group;
  }
  return nullptr;
}

MpsPool::Group* MpsPool::group_on(const GpuUuid& gpu) {
  return const_cast<Group*>(std::as_const(*this).group_on(gpu));
}

std::vector<RunningSlice*> MpsPool::jobs_of(const Group& group) const {
  std::vector<RunningSlice*> clients;
  for (RunningSlice& running : slices_) {
    if (running.slice().mode == Mode::kOverlap && running.position_of(group.gpus.front())) {
      clients.push_back(&running);
    }
  }
  return clients;
}

// MPS allows 87 bytes for this path, so it has only the start of the first GPU's UUID.
std::string MpsPool::pipe_directory(std::span<const GpuUuid> sorted_gpus) const {
  const std::string& uuid = sorted_gpus.front().text;
  const auto starts_alike = [&](const MonitoredGpu& other) {
    return other.device().uuid.text.compare(0, 12, uuid, 0, 12) == 0;
  };
  const bool is_ambiguous = std::count_if(gpus_.begin(), gpus_.end(), starts_alike) > 1;
  return fmt::format("{}/{}/pipe", state_.daemons(),
                     uuid.substr(4, is_ambiguous ? std::string::npos : 8));
}

bool MpsPool::is_outdated(const Group& group) const {
  const protocol::DaemonRecord& record = group.managed.record;
  return record.multi_user != settings_.multi_user || record.exclusive != settings_.exclusive ||
         record.gpus.size() != group.gpus.size() || group.managed.unreachable;
}

bool MpsPool::suits(const Group& group, const std::vector<GpuUuid>& gpus,
                    const Credentials& owner) const {
  const protocol::DaemonRecord& record = group.managed.record;
  return group.gpus == gpus && !is_outdated(group) &&
         (record.multi_user || record.uid == owner.uid);
}

bool MpsPool::is_needed(const GpuState& gpu_state) const {
  const bool locks_out_a_job =
      (settings_.exclusive || gpu_state.exclusive) && gpu_state.has(Mode::kIsolated);
  return gpu_state.has(Mode::kOverlap) ||
         (settings_.keep_up && !gpu_state.taken_whole() && !locks_out_a_job && !gpu_state.drained);
}

std::string MpsPool::why_unusable(const Device& device) const {
  if (!device.can.why_no_mps.empty()) return device.can.why_no_mps;
  if (geteuid() != 0 && (settings_.multi_user || settings_.exclusive)) {
    return "multi-user and exclusive mode need an agent that runs as root";
  }
  try {
    if (!has_programs_) steps_.require_programs();
    has_programs_ = true;
    mps::check_pipe_length(pipe_directory({&device.uuid, 1}));
  } catch (const Error& error) {
    return error.next_step().empty() ? error.cause()
                                     : fmt::format("{} ({})", error.cause(), error.next_step());
  }
  return {};
}

void MpsPool::describe(const Device& device, GpuState& gpu_state) const {
  gpu_state.mps_client_limit = device.can.mps_clients;
  const Group* group = group_on(gpu_state.gpu);
  if (group != nullptr) {
    const protocol::DaemonRecord& record = group->managed.record;
    gpu_state.mps = {group->gpus, record.multi_user ? std::nullopt : std::optional(record.uid),
                     is_outdated(*group), record.exclusive};
    gpu_state.exclusive = gpu_state.exclusive && !record.exclusive;  // That was our own doing.
  } else {
    gpu_state.mps_problem = why_unusable(device);
  }
  // A daemon that runs as one of several users is that user's to break, and must not shut out the
  // rest.
  const bool is_a_users =
      !settings_.multi_user &&
      std::any_of(gpu_state.tenants.begin(), gpu_state.tenants.end(), [](const Tenant& tenant) {
        return tenant.mode == Mode::kOverlap && tenant.uid != geteuid();
      });
  const bool is_vital = is_needed(gpu_state) && !is_a_users;
  bool stuck = false;
  if (const auto found = troubles_.find(gpu_state.gpu);
      found != troubles_.end() && gpu_state.mps_problem.empty()) {
    // Otherwise, once it is time for the next attempt, a request waits for that or makes it.
    const Trouble& trouble = found->second;
    stuck = trouble.stuck;
    if (stuck || is_vital || !loop_.has_reached(trouble.retry_at))
      gpu_state.mps_problem = trouble.problem;
    gpu_state.mps_problem_may_pass = true;
  }
  if (gpu_state.fault.empty() && !gpu_state.mps_problem.empty() && (stuck || is_vital)) {
    gpu_state.fault = "MPS is not working: " + gpu_state.mps_problem;
  }
}

void MpsPool::report(const GpuState& gpu_state, GpuStatus& gpu) const {
  const Group* group = group_on(gpu_state.gpu);
  const auto trouble = troubles_.find(gpu_state.gpu);
  MpsStatus status{"failed", pipe_directory({&gpu_state.gpu, 1})};
  if (trouble != troubles_.end() && !trouble->second.problem.empty()) {
    status.problem = trouble->second.problem;
  }
  if (group == nullptr) {
    if (status.problem) gpu.mps = status;
    return;
  }
  if (group->managed.unreachable) {
    status.problem = "it takes no new jobs, since " + group->managed.unasked;
  }
  constexpr const char* kStates[] = {"starting", "running", "stopping"};
  if (!status.problem || group->managed.unreachable || group->state != State::kStopping) {
    status.state = kStates[static_cast<int>(group->state)];
  }
  status.pipe_directory = group->managed.daemon.site().pipe_directory;
  if (group->state == State::kRunning) status.memory_used = gpu_state.mps_memory;
  gpu.mps = status;
}

Footprint MpsPool::footprint_on(const GpuUuid& gpu) const {
  const Group* group = group_on(gpu);
  if (group == nullptr) return {};
  const bool in_flux = group->state != State::kRunning && group->working;
  const auto& gpus = group->managed.record.gpus;
  return {
      .has_server = !in_flux,
      .server = std::ranges::find(gpus, gpu, &protocol::DaemonRecord::Gpu::uuid)->server_nvml_pid,
      .in_flux = in_flux};
}

std::vector<std::string> MpsPool::unapplied(GpuStates gpu_states) const {
  std::vector<std::string> reasons;
  for (const GpuState& gpu_state : gpu_states) {
    const Group* group = group_on(gpu_state.gpu);
    const bool running = group != nullptr && group->state == State::kRunning;
    std::string reason;
    if (group != nullptr && group->managed.unreachable) {
      reason = "takes no new jobs until its present ones end, since " + group->managed.unasked;
    } else if (running && group->is_disturbed) {
      reason = "has lost its socket or been sent a command, and is being checked";
    } else if (group != nullptr && is_outdated(*group)) {
      reason = gpu_state.has(Mode::kOverlap) ? "keeps its old settings until its jobs end"
                                             : "is stopping, to take the new settings";
    } else if (is_needed(gpu_state) && !gpu_state.mps_problem.empty()) {
      reason = "is not working: " + gpu_state.mps_problem;
    } else if (running ? group->verified_generation != generation_ : is_needed(gpu_state)) {
      reason = running && !group->managed.unasked.empty()
                   ? "cannot be asked: " + group->managed.unasked
                   : "has not yet answered under this configuration";
    }
    if (!reason.empty())
      reasons.push_back(fmt::format("MPS on GPU {} {}", gpu_state.index, reason));
  }
  return reasons;
}

bool MpsPool::awaits_answer(const Group& group) const {
  const auto trouble = troubles_.find(group.gpus.front());
  return group.verified_generation != generation_ &&
         (trouble == troubles_.end() || trouble->second.problem.empty());
}

bool MpsPool::has_applied(GpuStates gpu_states) const {
  const auto holds_back = [&](const Group& group) {
    return is_outdated(group) || awaits_answer(group);
  };
  const auto has_answered = [&](const Group& group) {
    return group.verified_generation == generation_;
  };
  return unapplied(gpu_states).empty() ||
         (std::ranges::any_of(groups_, has_answered) && std::ranges::none_of(groups_, holds_back));
}

bool MpsPool::is_applying() const {
  return !loop_.has_reached(applying_until_) &&
         std::ranges::any_of(groups_, [&](const Group& group) {
           return awaits_answer(group) && group.managed.unasked.empty();
         });
}

bool MpsPool::has_wound_down() const {
  return std::all_of(groups_.begin(), groups_.end(), [&](const Group& group) {
    return group.state == State::kRunning ? !jobs_of(group).empty() : !group.working;
  });
}

}  // namespace gpuslice
