// What one GPU can give one demand in one mode.
#pragma once

#include <string>
#include <variant>

#include "base/error.h"
#include "policy/gpu_state.h"

namespace gpuslice {

// NVML's total in use is a little more than its processes add up to, for good.
inline constexpr Bytes kNvmlNoise = 8 * kMiB;

struct Offer {
  Grant grant;
  Bytes left_over = 0;
  bool available_now = false;  // false while the room is still draining
};

struct Obstacle {
  Code code = Code::kNoCapacity;
  bool may_pass = true;  // waiting could help
  std::string text;      // follows the GPU's name: "has 2 GiB free"
};

std::variant<Offer, Obstacle> make_offer(const Demand& demand, Mode mode, const GpuState& gpu_state,
                                         const Policy& policy);

// The demand in bytes and compute on this GPU, whoever else is there.
Grant size_on(const Demand& demand, Mode mode, const GpuState& gpu_state, const Policy& policy);

// What all of a GPU's slices may add up to, as it is now.
Bytes usable_memory(const GpuState& gpu_state);

// Whether an isolated job on this GPU has its idle MPS daemon stopped first.
bool displaces_mps(const GpuState& gpu_state, bool whole, const Policy& policy);

}  // namespace gpuslice
