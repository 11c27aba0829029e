#include "policy/offer.h"

namespace gpuslice {
namespace {

// Set aside for a server that has never been measured, where guessing low would rob a running job.
constexpr Bytes kGuessedMpsMemory = 512 * kMiB;
// NVML's total in use is a little more than its processes add up to, for good.
constexpr Bytes kNvmlNoise = 8 * kMiB;

Bytes usable_in(Mode mode, bool whole, const Room& room, const Policy& policy) {
  if (mode == Mode::kOverlap) {
    const bool would_crowd = !room.mps && room.has(Mode::kIsolated);
    return room.usable - room.mps_memory.value_or(would_crowd ? kGuessedMpsMemory : 0);
  }
  return displaces_mps(room, whole, policy) ? room.usable : usable_memory(room);
}

std::optional<Obstacle> mps_obstacle(const Demand& demand, const Room& room, const Policy& policy) {
  if (!room.mps_problem.empty()) {
    return Obstacle{Code::kMps, room.mps_problem_may_pass, "cannot use MPS: " + room.mps_problem};
  }
  const Compute compute = size_on(demand, Mode::kOverlap, room, policy).compute;
  if (compute != 0 && compute < demand.processes * kLeastMpsCompute) {
    return Obstacle{Code::kMps, false, "cannot give a process under 1% of its SMs"};
  }
  int clients = demand.processes;
  for (const Tenant& tenant : room.tenants) {
    if (tenant.mode == Mode::kOverlap) clients += tenant.processes;
  }
  if (clients > room.mps_client_limit) {
    return Obstacle{Code::kMps, demand.processes <= room.mps_client_limit,
                    fmt::format("would have {} MPS clients, and the limit is {}", clients,
                                room.mps_client_limit)};
  }
  if ((policy.mps_exclusive || room.exclusive) && room.has(Mode::kIsolated)) {
    return Obstacle{Code::kMps, true, "has isolated jobs, which exclusive mode would lock out"};
  }
  if (!room.mps || !room.has(Mode::kOverlap)) return std::nullopt;  // An idle one is replaced.
  if (room.mps->user.value_or(policy.uid) != policy.uid) {
    return Obstacle{Code::kMps, true, "has an MPS server that serves another user"};
  }
  if (room.mps->outdated) {
    return Obstacle{Code::kMps, true, "has an MPS daemon that must restart with new settings"};
  }
  if (std::ssize(room.mps->gpus) != demand.count()) {
    return Obstacle{Code::kMps, true, "has an MPS daemon that covers a different set of GPUs"};
  }
  return std::nullopt;
}

std::optional<Obstacle> occupancy_obstacle(const Demand& demand, Mode mode, const Room& room) {
  const auto because = [](std::string text) { return Obstacle{.text = std::move(text)}; };
  if (room.taken_whole()) return because("is taken whole");
  if (demand.is_whole_gpu() && !room.tenants.empty()) {
    const std::size_t count = room.tenants.size();
    return because(fmt::format("has {} slice{} on it", count, count == 1 ? "" : "s"));
  }
  if (mode == Mode::kIsolated &&
      (room.exclusive ? !room.tenants.empty() : room.is_exclusive() && room.has(Mode::kOverlap))) {
    return because("is in exclusive mode, and in use");
  }
  // These sizes follow what is usable, which must not turn them into scraps.
  const Bytes tolerated = demand.is_whole_gpu() ? room.total / 4 : room.total / 8 * 7;
  if (!demand.memory && room.unmanaged > tolerated) {
    return because(
        fmt::format("has {} held by programs outside gpuslice", format_size(room.unmanaged)));
  }
  return std::nullopt;
}

std::string describe_free(Bytes free, const Room& room) {
  std::string text = fmt::format("has {} free", format_size(std::max<Bytes>(free, 0)));
  if (room.unmanaged > kNvmlNoise) {
    text += fmt::format(" (programs outside gpuslice hold {})", format_size(room.unmanaged));
  }
  return text;
}

}  // namespace

Bytes usable_memory(const Room& room) {
  return std::max<Bytes>(0, room.usable - (room.mps ? room.mps_memory.value_or(0) : 0));
}

bool displaces_mps(const Room& room, bool whole, const Policy& policy) {
  return room.mps && !room.has(Mode::kOverlap) &&
         (whole || room.is_exclusive() || !policy.mps_kept_up);
}

Grant size_on(const Demand& demand, Mode mode, const Room& room, const Policy& policy) {
  if (demand.memory) return {room.gpu, *demand.memory, demand.compute.value_or(0)};
  const Fraction share = demand.share.value_or(Fraction{});
  const Bytes usable = usable_in(mode, demand.is_whole_gpu(), room, policy);
  return {room.gpu, std::max(kMiB, share.of(usable) / kMiB * kMiB),
          std::max(1, static_cast<Compute>(share.of(kWholeGpu)))};
}

std::variant<Offer, Obstacle> make_offer(const Demand& demand, Mode mode, const Room& room,
                                         const Policy& policy) {
  Grant grant = size_on(demand, mode, room, policy);
  const Bytes usable = usable_in(mode, demand.is_whole_gpu(), room, policy);
  if (!room.fault.empty()) return Obstacle{Code::kGpuFault, true, "is unhealthy: " + room.fault};
  const Bytes most =
      room.usable + room.unmanaged - (mode == Mode::kOverlap ? room.mps_memory.value_or(0) : 0);
  if (grant.memory > most) {
    return Obstacle{Code::kInvalid, false, fmt::format("can give at most {}", format_size(most))};
  }
  if (mode == Mode::kOverlap) {
    if (auto obstacle = mps_obstacle(demand, room, policy)) return *obstacle;
  }
  if (auto obstacle = occupancy_obstacle(demand, mode, room)) return *obstacle;

  // Usable memory drifts as the MPS server and other programs grow. That must not keep the last of
  // four quarters out, so a share that only just misses takes what is left.
  const Bytes free = usable - room.sum(&Tenant::memory);
  const bool only_just_misses = grant.memory > free && grant.memory - free <= usable / 100 &&
                                grant.memory - free <= grant.memory / 10;
  if (!demand.memory && only_just_misses) grant.memory = free;
  if (grant.memory > free) return Obstacle{.text = describe_free(free, room)};

  if (const Compute left = kWholeGpu - room.sum(&Tenant::compute); grant.compute > left) {
    return Obstacle{.text = fmt::format("has {} of its compute free", format_compute(left))};
  }
  if (const auto& kept = room.reservation;
      kept && kept->holder != policy.ticket &&
      (grant.memory > kept->spare_memory || grant.compute > kept->spare_compute)) {
    return Obstacle{.text =
                        fmt::format("is kept for '{}', which is ahead in the queue", kept->name)};
  }

  const Bytes left_over = free - grant.memory;
  const bool available_now = demand.memory
                                 ? room.draining <= left_over
                                 : room.draining <= (room.unsettled ? 0 : left_over) + kNvmlNoise;
  return Offer{std::move(grant), left_over, available_now};
}

}  // namespace gpuslice
