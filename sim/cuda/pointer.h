// What lies at an address.
#pragma once

#include <optional>

#include "cuda/context.h"

namespace sim::cuda {

// An allocation, a mapping, or a stretch of pinned host memory.
struct Region {
  Address start;
  uint64_t size;
  std::optional<int> gpu;
  Context* context = nullptr;
  bool managed = false;
};

// Nothing for an address that the driver does not know, such as one of pageable memory.
std::optional<Region> region_at(Address address);

// The three places where that looks.
std::optional<Region> allocation_at(Address address);
std::optional<Region> mapping_at(Address address);
std::optional<Region> pinned_at(Address address);

// The entry of an ordered map of sized ranges that covers the address, or else the end.
template <typename Ranges>
auto covering(Ranges& ranges, Address address) {
  auto next = ranges.upper_bound(address);
  if (next == ranges.begin()) return ranges.end();
  --next;
  return address - next->first < next->second.size ? next : ranges.end();
}

template <typename Ranges>
bool overlaps(Ranges& ranges, Address start, uint64_t size) {
  const auto next = ranges.lower_bound(start);
  return covering(ranges, start) != ranges.end() ||
         (next != ranges.end() && next->first - start < size);
}

}  // namespace sim::cuda
