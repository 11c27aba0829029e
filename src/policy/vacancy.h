// The room of a slice that has ended, while it is kept for its successor: the next job that has the
// same owner and name. To every other request it is a tenant like any other.
#pragma once

#include <span>

#include "policy/offer.h"

namespace gpuslice {

inline void occupy_with(const Slice& ended, GpuState& gpu_state) {
  for (const Grant& grant : ended.grants) {
    if (grant.gpu != gpu_state.gpu) continue;
    gpu_state.tenants.push_back({.id = ended.id,
                                 .uid = ended.uid,
                                 .mode = ended.mode,
                                 .memory = grant.memory,
                                 .compute = grant.compute,
                                 .processes = ended.processes,
                                 .whole = ended.whole});
  }
}

// The GPUs as the successor sees them.
inline std::vector<GpuState> vacated_by(const Slice& ended, std::span<const GpuState> gpu_states) {
  std::vector<GpuState> vacated(gpu_states.begin(), gpu_states.end());
  for (GpuState& gpu_state : vacated) {
    std::erase_if(gpu_state.tenants, [&](const Tenant& tenant) { return tenant.id == ended.id; });
  }
  return vacated;
}

// Such a successor takes nothing from a queued request, so no reservation stands in its way.
inline bool asks_no_more_than(const Slice& ended, const Demand& demand,
                              std::span<const GpuState> gpu_states, const Policy& policy) {
  return std::ranges::all_of(ended.grants, [&](const Grant& had) {
    const auto gpu_state = std::ranges::find(gpu_states, had.gpu, &GpuState::gpu);
    if (gpu_state == gpu_states.end()) return true;
    const Grant wanted = size_on(demand, ended.mode, *gpu_state, policy);
    const Bytes drift = demand.memory ? 0 : gpu_state->usable / 100;
    return wanted.memory <= had.memory + drift && wanted.compute <= had.compute;
  });
}

}  // namespace gpuslice
