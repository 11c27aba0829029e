// What modules, libraries, graphs and limits cost, where NVML has no figure for the process.
//
// Each is charged what the GPU's total rose by as it was made. The neighbours move the total too,
// and nothing will correct a wrong charge later. A neighbour's large allocation seldom falls inside
// two calls in a row, so a large rise is believed only as far as the one before it went.
#pragma once

#include "abi/cuda.h"
#include "quota/table.h"

namespace gpuslice::quota {

struct Code {
  std::uint64_t key;  // the driver's handle
  CUcontext context;  // with which it ends; null for a library
};

// It only keeps count: the caller charges and refunds.
class InferredCode {
 public:
  // How much of a rise to believe.
  std::uint64_t weigh(std::uint64_t rise, bool has_neighbours) {
    const std::uint64_t previous = std::exchange(previous_rise_, rise);
    return has_neighbours ? std::min(rise, std::max(previous, kAlwaysBelieved)) : rise;
  }

  void add(Code code, std::uint64_t bytes) {
    Cost* cost = bytes != 0 ? costs_.obtain(code.key) : nullptr;
    if (cost != nullptr) *cost = {cost->bytes + bytes, code.context};
  }

  // These two return how much was taken off.
  std::uint64_t remove(std::uint64_t key, std::uint64_t at_most = UINT64_MAX) {
    Cost* cost = costs_.find(key);
    if (cost == nullptr) return 0;
    const std::uint64_t bytes = std::min(cost->bytes, at_most);
    cost->bytes -= bytes;
    if (cost->bytes == 0) costs_.erase(key);
    return bytes;
  }

  std::uint64_t remove_all_of(CUcontext context) {
    std::uint64_t bytes = 0;
    costs_.erase_if([&](std::uint64_t, const Cost& cost) {
      if (cost.context == context) bytes += cost.bytes;
      return cost.context == context;
    });
    return bytes;
  }

 private:
  static constexpr std::uint64_t kAlwaysBelieved = 32 * kMiB;  // docs/reference/memory.md has it.

  struct Cost {
    std::uint64_t bytes;
    CUcontext context;
  };

  Table<Cost> costs_;
  std::uint64_t previous_rise_ = 0;
};

}  // namespace gpuslice::quota
