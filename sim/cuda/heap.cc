#include "cuda/memory.h"

namespace sim::cuda {
namespace {

constexpr uint64_t kLargestSmall = kBlock / 2;

}  // namespace

std::optional<Address> FreeRanges::take(uint64_t size) {
  const auto fit = by_size_.lower_bound({size, 0});
  if (fit == by_size_.end()) return std::nullopt;
  const auto [room, start] = *fit;
  by_size_.erase(fit);
  by_start_.erase(start);
  if (room > size) {
    by_size_.emplace(room - size, start + size);
    by_start_.emplace(start + size, room - size);
  }
  return start;
}

bool FreeRanges::give(Address start, uint64_t size) {
  const auto absorb = [&](auto neighbour) {
    start = std::min(start, neighbour->first);
    size += neighbour->second;
    by_size_.erase({neighbour->second, neighbour->first});
    return by_start_.erase(neighbour);
  };
  auto next = by_start_.lower_bound(start);
  if (next != by_start_.end() && next->first == start + size && next->first % boundary_ != 0) {
    next = absorb(next);
  }
  if (next != by_start_.begin() && start % boundary_ != 0) {
    if (const auto before = std::prev(next); before->first + before->second == start) {
      absorb(before);
    }
  }
  if (size == boundary_) return true;
  by_start_.emplace_hint(next, start, size);
  by_size_.emplace(size, start);
  return false;
}

Address AddressSpace::reserve(uint64_t size) {
  require(size <= kLargestAllocation, kOutOfMemory);
  size = round_up(size, kBlock);
  if (const auto spare = spare_.find(size); spare != spare_.end() && !spare->second.empty()) {
    const Address start = spare->second.back();
    spare->second.pop_back();
    return start;
  }
  require(size <= end_ - next_, kOutOfMemory);
  return std::exchange(next_, next_ + size);
}

AddressSpace& address_space() {
  static auto& space = *new AddressSpace(kFirstDeviceAddress, kEndOfDeviceAddresses);
  return space;
}

Address BlockHeap::take_blocks(uint64_t size) {
  require(size <= kLargestAllocation, kOutOfMemory);
  const uint64_t before = charge_.bytes();
  charge_.resize(before + round_up(size, kBlock));
  try {
    return addresses_.reserve(size);
  } catch (const Failure&) {
    charge_.shrink_to(before);
    throw;
  }
}

void BlockHeap::return_blocks(Address address, uint64_t size) {
  addresses_.release(address, size);
  charge_.shrink_to(charge_.bytes() - round_up(size, kBlock));
}

Address BlockHeap::allocate(uint64_t size) {
  if (size > kLargestSmall) return take_blocks(size);
  size = round_up(size, kAlignment);
  if (const auto gap = gaps_.take(size)) return *gap;
  const Address block = take_blocks(kBlock);
  gaps_.give(block + size, kBlock - size);
  return block;
}

void BlockHeap::release(Address address, uint64_t size) {
  if (size > kLargestSmall) return return_blocks(address, size);
  if (gaps_.give(address, round_up(size, kAlignment))) {
    return_blocks(address - address % kBlock, kBlock);
  }
}

const std::shared_ptr<BlockHeap>& heap_of(Context& context) {
  auto& heap = context.live->heap;
  if (!heap) heap = std::make_shared<BlockHeap>(context.gpu, address_space());
  return heap;
}

}  // namespace sim::cuda
