#include "policy/offer.h"

#include "policy/sharing.h"
#include "policy/time_shares.h"

namespace gpuslice {
namespace {

// Set aside for a server that has never been measured, where guessing low would rob a running job.
constexpr Bytes kGuessedMpsMemory = 512 * kMiB;

Bytes usable_in(Mode mode, bool whole, const GpuState& gpu_state, const Policy& policy) {
  if (mode == Mode::kOverlap) {
    const bool would_crowd = !gpu_state.mps && gpu_state.has(Mode::kIsolated);
    return gpu_state.usable - gpu_state.mps_memory.value_or(would_crowd ? kGuessedMpsMemory : 0);
  }
  return displaces_mps(gpu_state, whole, policy) ? gpu_state.usable : usable_memory(gpu_state);
}

std::optional<Obstacle> mps_obstacle(const Demand& demand, const GpuState& gpu_state,
                                     const Policy& policy) {
  if (!gpu_state.mps_problem.empty()) {
    return Obstacle{Code::kMps, gpu_state.mps_problem_may_pass,
                    "cannot use MPS: " + gpu_state.mps_problem};
  }
  const Compute compute = size_on(demand, Mode::kOverlap, gpu_state, policy).compute;
  if (compute != 0 && compute < demand.processes * kLeastMpsCompute) {
    return Obstacle{Code::kMps, false, "cannot give a process under 1% of its SMs"};
  }
  int clients = demand.processes;
  for (const Tenant& tenant : gpu_state.tenants) {
    if (tenant.mode == Mode::kOverlap) clients += tenant.processes;
  }
  if (clients > gpu_state.mps_client_limit) {
    return Obstacle{Code::kMps, demand.processes <= gpu_state.mps_client_limit,
                    fmt::format("would have {} MPS clients, and the limit is {}", clients,
                                gpu_state.mps_client_limit)};
  }
  if ((policy.mps_exclusive || gpu_state.exclusive) && gpu_state.has(Mode::kIsolated)) {
    return Obstacle{Code::kMps, true, "has isolated jobs, which exclusive mode would lock out"};
  }
  if (!gpu_state.mps || !gpu_state.has(Mode::kOverlap))
    return std::nullopt;  // An idle one is replaced.
  if (gpu_state.mps->user.value_or(policy.uid) != policy.uid) {
    return Obstacle{Code::kMps, true, "has an MPS server that serves another user"};
  }
  if (gpu_state.mps->outdated) {
    return Obstacle{Code::kMps, true,
                    "has an MPS daemon that must restart before it takes new jobs"};
  }
  if (std::ssize(gpu_state.mps->gpus) != demand.count()) {
    return Obstacle{Code::kMps, true, "has an MPS daemon that covers a different set of GPUs"};
  }
  return std::nullopt;
}

std::optional<Obstacle> occupancy_obstacle(const Demand& demand, Mode mode,
                                           const GpuState& gpu_state, const Policy& policy) {
  const auto because = [](std::string text) { return Obstacle{.text = std::move(text)}; };
  if (gpu_state.taken_whole()) return because("is taken whole");
  if (demand.is_whole_gpu() && !gpu_state.tenants.empty()) {
    const std::size_t count = gpu_state.tenants.size();
    return because(fmt::format("has {} slice{} on it", count, count == 1 ? "" : "s"));
  }
  if (!gpu_state.tenants.empty() && !may_share(policy.capped, gpu_state.tenants.front().capped)) {
    return because(policy.capped ? "has jobs with no memory cap, beside which none can be kept"
                                 : "has jobs with a memory cap, which a job with none could break");
  }
  if (mode == Mode::kIsolated &&
      (gpu_state.exclusive ? !gpu_state.tenants.empty()
                           : gpu_state.is_exclusive() && gpu_state.has(Mode::kOverlap))) {
    return because("is in exclusive mode, and in use");
  }
  // These sizes follow what is usable, which must not turn them into scraps.
  const Bytes tolerated = demand.is_whole_gpu() ? gpu_state.total / 4 : gpu_state.total / 8 * 7;
  if (!demand.memory && gpu_state.unmanaged > tolerated) {
    return because(
        fmt::format("has {} held by programs outside gpuslice", format_size(gpu_state.unmanaged)));
  }
  return std::nullopt;
}

Obstacle time_obstacle(Mode mode, const GpuState& gpu_state) {
  const Compute promised = time_guaranteed(gpu_state);
  if (mode == Mode::kOverlap) {
    return {Code::kMps, true,
            fmt::format(
                "has promised {} of its time to isolated jobs, and an MPS server could take half",
                format_compute(promised))};
  }
  return {.text = fmt::format("can promise only {} of its time beside its MPS server",
                              format_compute(std::max(0, kTimeBesideMps - promised)))};
}

std::string describe_free(Bytes free, const GpuState& gpu_state) {
  std::string text = fmt::format("has {} free", format_size(std::max<Bytes>(free, 0)));
  if (gpu_state.unmanaged > kNvmlNoise) {
    text += fmt::format(" (programs outside gpuslice hold {})", format_size(gpu_state.unmanaged));
  }
  return text;
}

}  // namespace

Bytes usable_memory(const GpuState& gpu_state) {
  Bytes server = gpu_state.mps ? gpu_state.mps_memory.value_or(0) : 0;
  // A daemon that has failed under its jobs is started again, and will want its room back.
  if (!gpu_state.mps && gpu_state.has(Mode::kOverlap)) {
    server = gpu_state.mps_memory.value_or(kGuessedMpsMemory);
  }
  return std::max<Bytes>(0, gpu_state.usable - server);
}

bool displaces_mps(const GpuState& gpu_state, bool whole, const Policy& policy) {
  return gpu_state.mps && !gpu_state.has(Mode::kOverlap) &&
         (whole || gpu_state.is_exclusive() || !policy.mps_kept_up);
}

Grant size_on(const Demand& demand, Mode mode, const GpuState& gpu_state, const Policy& policy) {
  if (const auto own = demand.sizes.find(gpu_state.gpu.text); own != demand.sizes.end()) {
    return {gpu_state.gpu, own->second.memory, own->second.compute};
  }
  if (demand.memory) return {gpu_state.gpu, *demand.memory, demand.compute.value_or(0)};
  const Fraction share = demand.share.value_or(Fraction{});
  const Bytes usable = usable_in(mode, demand.is_whole_gpu(), gpu_state, policy);
  return {gpu_state.gpu, std::max(kMiB, share.of(usable) / kMiB * kMiB),
          std::max(1, static_cast<Compute>(share.of(kWholeGpu)))};
}

std::variant<Offer, Obstacle> make_offer(const Demand& demand, Mode mode, const GpuState& gpu_state,
                                         const Policy& policy) {
  Grant grant = size_on(demand, mode, gpu_state, policy);
  const Bytes usable = usable_in(mode, demand.is_whole_gpu(), gpu_state, policy);
  if (gpu_state.drained && !policy.may_use_drained) {
    return Obstacle{Code::kDenied, !gpu_state.is_excluded, "is drained: " + *gpu_state.drained};
  }
  if (!gpu_state.fault.empty())
    return Obstacle{Code::kGpuFault, true, "is unhealthy: " + gpu_state.fault};
  const Bytes most = gpu_state.usable + gpu_state.unmanaged -
                     (mode == Mode::kOverlap ? gpu_state.mps_memory.value_or(0) : 0);
  if (grant.memory > most) {
    const char* because = gpu_state.has_hosts_memory ? " beside gpuslice.hostReserve" : "";
    return Obstacle{Code::kInvalid, false,
                    fmt::format("can give at most {}{}", format_size(most), because)};
  }
  if (!gpu_state.why_no_driver_cap.empty() && policy.capped && !demand.is_whole_gpu()) {
    return Obstacle{
        Code::kUnavailable, false,
        "cannot have the driver's cap, which is required: " + gpu_state.why_no_driver_cap};
  }
  if (gpu_state.parent && demand.may_be_suspended()) {
    return Obstacle{Code::kUnavailable, false,
                    "is a MIG instance, on which the driver cannot suspend a job"};
  }
  if (gpu_state.has_hosts_memory && demand.may_be_suspended()) {
    return Obstacle{Code::kUnavailable, false,
                    "has only the host's memory, so suspending a job would free none"};
  }
  if (mode == Mode::kOverlap) {
    if (auto obstacle = mps_obstacle(demand, gpu_state, policy)) return *obstacle;
  }
  if (auto obstacle = occupancy_obstacle(demand, mode, gpu_state, policy)) return *obstacle;

  // Usable memory drifts as the MPS server and other programs grow. That must not keep the last of
  // four quarters out, so a share that only just misses takes what is left.
  const Bytes free = usable - gpu_state.sum(&Tenant::memory);
  const bool only_just_misses = grant.memory > free && grant.memory - free <= usable / 100 &&
                                grant.memory - free <= grant.memory / 10;
  if (!demand.memory && only_just_misses) grant.memory = free;
  const auto least = policy.least_memory.find(gpu_state.gpu);
  if (grant.memory > free || (least != policy.least_memory.end() && least->second > grant.memory)) {
    return Obstacle{.text = describe_free(free, gpu_state)};
  }

  if (const Compute left = kWholeGpu - gpu_state.sum(&Tenant::compute); grant.compute > left) {
    return Obstacle{.text = fmt::format("has {} of its compute free", format_compute(left))};
  }
  if (!policy.scheduled && breaks_guarantees(grant.compute, mode, gpu_state)) {
    return time_obstacle(mode, gpu_state);
  }
  if (const auto& kept = gpu_state.reservation;
      kept && kept->holder != policy.ticket && demand.priority <= kept->priority &&
      (!policy.is_waking || kept->keeps_out_wakers) &&
      std::ranges::count(policy.admitted_to, gpu_state.gpu) == 0 &&
      (grant.memory > kept->spare_memory || grant.compute > kept->spare_compute)) {
    return Obstacle{.text =
                        fmt::format("is kept for '{}', which is ahead in the queue", kept->name)};
  }

  const Bytes left_over = free - grant.memory;
  const bool available_now =
      demand.memory ? gpu_state.draining <= left_over
                    : gpu_state.draining <= (gpu_state.unsettled ? 0 : left_over) + kNvmlNoise;
  return Offer{std::move(grant), left_over, available_now};
}

}  // namespace gpuslice
