// Memory that belongs to a context, and ends with it: plain, pitched and managed memory, and
// arrays.
#pragma once

#include "quota/gpu.h"
#include "quota/table.h"

namespace gpuslice::quota {

// Never freed, only reused, so a pointer to one is always safe to follow.
struct Context {
  CUcontext handle;  // null if the record is not in use
  Gpu* gpu;
  Context* next;
  std::uint32_t number;  // below kBlock
  bool is_primary;
  bool is_charged;
  unsigned users;
  std::uint64_t bytes;  // its own cost
  std::uint64_t spare;  // unused bytes in the blocks that its small allocations share
};

struct Allocation {
  Context* context;
  std::uint64_t bytes : 63;  // Bit-fields keep the table small, which keeps it in the cache.
  bool is_managed : 1;
};

// Every function needs the job's lock, which is not held while the driver is called. So:
//
//     reserve, the driver allocates, add (or cancel)
//     take,    the driver frees,     refund (or put_back)
//
// A record is taken out before the driver frees, since another thread may get the same address the
// moment it has; it is refunded after, since until then the memory is still there.
class Allocations {
 public:
  // What is reserved for an allocation of that size, or nothing if it does not fit.
  static std::optional<std::uint64_t> reserve(Context& context, std::uint64_t bytes) {
    const bool is_packed = bytes < kBlock && footprint(bytes) <= context.spare;
    const std::uint64_t reserved = is_packed ? 0 : round_up(bytes, kBlock);
    if (!context.gpu->reserve(reserved)) return std::nullopt;
    context.gpu->begin_call();
    return reserved;
  }

  static void cancel(Context& context, std::uint64_t reserved) {
    context.gpu->end_call();
    context.gpu->refund(reserved);
  }

  // Returns false, with nothing charged, if it has turned out larger and does not fit.
  [[nodiscard]] bool add(CUdeviceptr address, Allocation allocation, std::uint64_t reserved);

  bool take(CUdeviceptr address, Allocation& allocation) {
    if (!pointers_.take(address, allocation)) return false;
    allocation.context->gpu->begin_call();
    return true;
  }

  void put_back(CUdeviceptr address, Allocation allocation);

  void refund(CUdeviceptr address, Allocation allocation) {
    allocation.context->gpu->end_call();
    release(address, allocation);
  }

  // The same after a free that a stream may not have reached. The memory stays charged for as long
  // as NVML shows it.
  void refund_when_gone(CUdeviceptr address, Allocation allocation);

  // Arrays and mipmaps, by handle, with the bytes that are charged for each.
  Table<Allocation>& arrays() { return arrays_; }

  // The driver has destroyed the context.
  void refund_all(Context& context);

 private:
  // How much of a block a small allocation uses up.
  static std::uint64_t footprint(std::uint64_t bytes) {
    return bytes <= kBlock / 2 ? round_up(bytes, 512) : kBlock;
  }

  static std::uint64_t block_key(CUdeviceptr address, const Context& context) {
    return address / kBlock * kBlock + context.number;
  }

  static void refund_cost(Allocation allocation, std::uint64_t cost);
  void release(CUdeviceptr address, Allocation allocation);

  Table<Allocation> pointers_;
  Table<Allocation> arrays_;
  Table<std::uint32_t> blocks_;  // how many small allocations lie in each
};

}  // namespace gpuslice::quota
