// The room of a slice that has ended, while it is kept for its successor: the next job that has the
// same owner and name. To every other request it is a tenant like any other.
#pragma once

#include <span>

#include "policy/gpu_state.h"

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

// Such a successor takes nothing from a queued request, so no reservation stands in its way. Shares
// are compared by their compute, since the memory that they come to drifts.
inline bool asks_no_more_than(const Slice& ended, const Demand& demand) {
  const Grant& had = ended.grants.front();
  if (!demand.memory) return demand.share.value_or(Fraction{}).of(kWholeGpu) <= had.compute;
  return *demand.memory <= had.memory && demand.compute.value_or(0) <= had.compute;
}

}  // namespace gpuslice
