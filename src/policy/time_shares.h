// What guarantees of time are worth on a GPU, and what they leave for jobs that have none.
#pragma once

#include "policy/gpu_state.h"

namespace gpuslice {

// An MPS server takes no turns. While it is busy the hardware gives it every other time slice, so
// the isolated jobs beside it can count on only this much between them.
inline constexpr Compute kTimeBesideMps = kWholeGpu / 2;

// What the GPU's isolated jobs have been promised.
Compute time_guaranteed(const GpuState& gpu_state);

// The part of an isolated tenant's guarantee that it can count on.
Compute time_in_force(Compute guarantee, const GpuState& gpu_state);

// Whether a newcomer would leave the GPU with guarantees that cannot be met.
bool breaks_guarantees(Compute compute, Mode mode, const GpuState& gpu_state);

// Whether a newcomer would leave an isolated job with no limit, itself or another, next to no time.
bool starves_a_job(Compute compute, Mode mode, const GpuState& gpu_state);

}  // namespace gpuslice
