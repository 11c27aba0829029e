#pragma once

#include <span>
#include <vector>

#include "policy/gpu_state.h"

namespace gpuslice {

// The GPUs that a demand may use: those it names, in its order, or else all that it can see.
// Throws if it names an unknown, ambiguous or hidden one, or if there are too few. A job has a MIG
// instance alone, unless a scheduler hands out the devices and they are `only_booked` here.
std::vector<const GpuState*> select_gpus(const Demand& demand, std::span<const GpuState> gpu_states,
                                         bool only_booked = false);

// The MIG instances of the GPU that `id` names. None if it names anything else.
std::vector<const GpuState*> instances_of(const std::string& id,
                                          std::span<const GpuState> gpu_states);

}  // namespace gpuslice
