// What the pool says about itself.
#include "agent/enforce/mps/pool.h"
#include "mps/keeper.h"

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
  for (RunningSlice& job : jobs_) {
    if (job.slice().mode == Mode::kOverlap && job.position_of(group.gpus.front())) {
      clients.push_back(&job);
    }
  }
  return clients;
}

// MPS allows 87 bytes for this path, so it has only the start of the first GPU's UUID.
std::string MpsPool::pipe_directory(std::span<const GpuUuid> sorted_gpus) const {
  const std::string& uuid = sorted_gpus.front().text;
  const auto starts_alike = [&](const MonitoredGpu& other) {
    return other.identity().uuid.text.compare(0, 12, uuid, 0, 12) == 0;
  };
  const bool is_ambiguous = std::count_if(gpus_.begin(), gpus_.end(), starts_alike) > 1;
  return fmt::format("{}/{}/pipe", state_.daemons(),
                     uuid.substr(4, is_ambiguous ? std::string::npos : 8));
}

bool MpsPool::is_outdated(const Group& group) const {
  const protocol::DaemonRecord& record = group.managed.record;
  return record.multi_user != settings_.multi_user || record.exclusive != settings_.exclusive ||
         record.gpus.size() != group.gpus.size();
}

bool MpsPool::is_needed(const GpuState& gpu_state) const {
  const bool locks_out_a_job =
      (settings_.exclusive || gpu_state.exclusive) && gpu_state.has(Mode::kIsolated);
  return gpu_state.has(Mode::kOverlap) ||
         (settings_.keep_up && !gpu_state.taken_whole() && !locks_out_a_job);
}

std::string MpsPool::why_unusable(const nvidia::Gpu& gpu) const {
  constexpr int kVolta = 70;
  if (gpu.capability != 0 && gpu.capability < kVolta) {
    return "its limits need compute capability 7.0";
  }
  if (geteuid() != 0 && (settings_.multi_user || settings_.exclusive)) {
    return "multi-user and exclusive mode need an agent that runs as root";
  }
  try {
    if (!has_programs_) mps::require_programs();
    has_programs_ = true;
    mps::check_pipe_length(pipe_directory({&gpu.uuid, 1}));
  } catch (const Error& error) {
    return error.next_step().empty() ? error.cause()
                                     : fmt::format("{} ({})", error.cause(), error.next_step());
  }
  return {};
}

void MpsPool::describe(const nvidia::Gpu& gpu, GpuState& gpu_state) const {
  gpu_state.mps_client_limit = client_limit_;
  const Group* group = group_on(gpu_state.gpu);
  if (group != nullptr) {
    const protocol::DaemonRecord& record = group->managed.record;
    gpu_state.mps = {group->gpus, record.multi_user ? std::nullopt : std::optional(record.uid),
                     is_outdated(*group), record.exclusive};
  } else {
    gpu_state.mps_problem = why_unusable(gpu);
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
    if (stuck || is_vital || !trouble.retry.passed()) gpu_state.mps_problem = trouble.problem;
    gpu_state.mps_problem_may_pass = true;
  }
  if (gpu_state.fault.empty() && !gpu_state.mps_problem.empty() && (stuck || is_vital)) {
    gpu_state.fault = "MPS is not working: " + gpu_state.mps_problem;
  }
}

std::optional<MpsStatus> MpsPool::status(const GpuState& gpu_state) const {
  const Group* group = group_on(gpu_state.gpu);
  const auto trouble = troubles_.find(gpu_state.gpu);
  MpsStatus status{"failed", pipe_directory({&gpu_state.gpu, 1})};
  if (trouble != troubles_.end() && !trouble->second.problem.empty()) {
    status.problem = trouble->second.problem;
  }
  if (group == nullptr) return status.problem ? std::optional(status) : std::nullopt;
  constexpr const char* kStates[] = {"starting", "running", "stopping"};
  if (!status.problem || group->state != State::kStopping) {
    status.state = kStates[static_cast<int>(group->state)];
  }
  status.pipe_directory = group->managed.daemon.site().pipe_directory;
  if (group->state == State::kRunning) status.memory_used = gpu_state.mps_memory;
  return status;
}

std::optional<pid_t> MpsPool::server_on(const GpuUuid& gpu) const {
  const Group* group = group_on(gpu);
  if (group == nullptr) return std::nullopt;
  return std::ranges::find(group->managed.record.gpus, gpu, &protocol::DaemonRecord::Gpu::uuid)
      ->server_nvml_pid;
}

bool MpsPool::is_in_flux(const GpuUuid& gpu) const {
  const Group* group = group_on(gpu);
  return group != nullptr && group->state != State::kRunning && group->working;
}

bool MpsPool::has_made_exclusive(const GpuUuid& gpu) const {
  const Group* group = group_on(gpu);
  return group != nullptr && group->managed.record.exclusive;
}

std::vector<std::string> MpsPool::unapplied(std::span<const GpuState> gpu_states) const {
  std::vector<std::string> reasons;
  for (const GpuState& gpu_state : gpu_states) {
    const Group* group = group_on(gpu_state.gpu);
    const bool running = group != nullptr && group->state == State::kRunning;
    std::string reason;
    if (group != nullptr && is_outdated(*group)) {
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

bool MpsPool::has_applied(std::span<const GpuState> gpu_states) const {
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
  return !applying_.passed() && std::ranges::any_of(groups_, [&](const Group& group) {
    return awaits_answer(group) && group.managed.unasked.empty();
  });
}

bool MpsPool::has_wound_down() const {
  return std::all_of(groups_.begin(), groups_.end(), [&](const Group& group) {
    return group.state == State::kRunning ? !jobs_of(group).empty() : !group.working;
  });
}

}  // namespace gpuslice
