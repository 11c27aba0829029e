#include "policy/time_shares.h"

namespace gpuslice {
namespace {

constexpr Compute kLeastUsefulTime = kWholeGpu / 20;

Compute time_to_share(Mode newcomer, const GpuState& gpu_state) {
  return newcomer == Mode::kOverlap || gpu_state.has(Mode::kOverlap) ? kTimeBesideMps : kWholeGpu;
}

Compute time_left(Compute compute, Mode mode, const GpuState& gpu_state) {
  return time_to_share(mode, gpu_state) - time_guaranteed(gpu_state) -
         (mode == Mode::kIsolated ? compute : 0);
}

}  // namespace

Compute time_guaranteed(const GpuState& gpu_state) {
  Compute sum = 0;
  for (const Tenant& tenant : gpu_state.tenants) {
    if (tenant.mode == Mode::kIsolated) sum += tenant.compute;
  }
  return sum;
}

Compute time_in_force(Compute guarantee, const GpuState& gpu_state) {
  const Compute promised = time_guaranteed(gpu_state);
  const Compute available = time_to_share(Mode::kIsolated, gpu_state);
  return promised > available ? guarantee * available / promised : guarantee;
}

bool breaks_guarantees(Compute compute, Mode mode, const GpuState& gpu_state) {
  // Another client costs nobody time, and nor does an isolated job that is promised none.
  const bool takes_time = mode == Mode::kOverlap ? !gpu_state.has(Mode::kOverlap) : compute != 0;
  return takes_time && time_left(compute, mode, gpu_state) < 0;
}

bool starves_a_job(Compute compute, Mode mode, const GpuState& gpu_state) {
  const auto lives_on_spare_time = [](const Tenant& tenant) {
    return tenant.mode == Mode::kIsolated && tenant.compute == 0;
  };
  const bool is_at_stake = (mode == Mode::kIsolated && compute == 0) ||
                           std::ranges::any_of(gpu_state.tenants, lives_on_spare_time);
  return is_at_stake && time_left(compute, mode, gpu_state) < kLeastUsefulTime;
}

}  // namespace gpuslice
