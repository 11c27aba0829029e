// Whether a running slice may change its size.
#pragma once

#include <span>

#include "policy/gpu_state.h"

namespace gpuslice {

// For each of the slice's GPUs. What is left out stays as it is.
struct Change {
  std::optional<Bytes> memory;
  std::optional<Compute> compute;
};

enum class Growth { kReady, kDraining };

// Throws if no such slice can have that size, or if one of its GPUs has no room for it. The GPUs'
// states must have the slice as a tenant, and what is kept for queued requests.
Growth grow(const Slice& slice, const Change& change, std::span<const GpuState> gpu_states);

}  // namespace gpuslice
