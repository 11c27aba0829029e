#pragma once

#include "policy/placement.h"

namespace gpuslice {

// Empty GPUs with so many GiB usable.
inline std::vector<GpuState> make_rooms(std::initializer_list<int> sizes) {
  std::vector<GpuState> gpu_states;
  for (const int size : sizes) {
    const int index = static_cast<int>(gpu_states.size());
    gpu_states.push_back({.gpu = {fmt::format("GPU-{0:x}{0:x}ab", index)},
                          .index = index,
                          .total = size * kGiB,
                          .usable = size * kGiB});
  }
  return gpu_states;
}

}  // namespace gpuslice
