#pragma once

#include "policy/placement.h"

namespace gpuslice {

// Empty GPUs with so many GiB usable.
inline std::vector<Room> make_rooms(std::initializer_list<int> sizes) {
  std::vector<Room> rooms;
  for (const int size : sizes) {
    const int index = static_cast<int>(rooms.size());
    rooms.push_back({.gpu = {fmt::format("GPU-{0:x}{0:x}ab", index)},
                     .index = index,
                     .total = size * kGiB,
                     .usable = size * kGiB});
  }
  return rooms;
}

}  // namespace gpuslice
