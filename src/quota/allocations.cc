#include "quota/allocations.h"

namespace gpuslice::quota {

// A small allocation is charged by the block that its address lies in, so the charge follows the
// driver's own packing, fragmentation included.
bool Allocations::add(CUdeviceptr address, Allocation allocation, std::uint64_t reserved) {
  Context& context = *allocation.context;
  Gpu& gpu = *context.gpu;
  Allocation* record = pointers_.obtain(address);
  if (record != nullptr && record->context != nullptr) [[unlikely]] {
    release(address, *record);  // It was freed in a way that we have not seen, or not yet.
  }

  const bool is_small = allocation.bytes < kBlock;
  std::uint32_t* sharers = is_small ? blocks_.obtain(block_key(address, context)) : nullptr;
  const bool is_packed = sharers != nullptr && *sharers != 0;
  const std::uint64_t cost = is_packed ? 0 : round_up(allocation.bytes, kBlock);
  const auto pay = [&](std::uint64_t bytes) {
    return gpu.top_up(bytes) || (gpu.trim_pools() && gpu.top_up(bytes));
  };
  gpu.end_call();
  if (record == nullptr || (is_small && sharers == nullptr) ||
      (cost > reserved && !pay(cost - reserved))) [[unlikely]] {
    if (is_small && !is_packed) blocks_.erase(block_key(address, context));
    pointers_.erase(address);
    gpu.refund(reserved);
    return false;
  }

  *record = allocation;
  if (is_small) {
    ++*sharers;
    context.spare = minus(context.spare + cost, footprint(allocation.bytes));
  }
  if (allocation.is_managed) gpu.add_managed(cost);
  if (cost < reserved) gpu.refund(reserved - cost);
  if (cost != 0) gpu.note_peak();
  return true;
}

void Allocations::put_back(CUdeviceptr address, Allocation allocation) {
  allocation.context->gpu->end_call();
  if (Allocation* record = pointers_.obtain(address)) *record = allocation;
}

void Allocations::refund_when_gone(CUdeviceptr address, Allocation allocation) {
  Gpu& gpu = *allocation.context->gpu;
  gpu.end_call();
  const bool is_small = allocation.bytes < kBlock;
  const std::uint64_t freed = is_small ? 0 : round_up(allocation.bytes, kBlock);
  if (is_small) release(address, allocation);
  if (allocation.is_managed) gpu.remove_managed(freed);
  gpu.measure(freed);
}

void Allocations::refund_cost(Allocation allocation, std::uint64_t cost) {
  Gpu& gpu = *allocation.context->gpu;
  if (allocation.is_managed) gpu.remove_managed(cost);
  gpu.refund(cost);
}

void Allocations::release(CUdeviceptr address, Allocation allocation) {
  Context& context = *allocation.context;
  if (allocation.bytes >= kBlock) {
    refund_cost(allocation, round_up(allocation.bytes, kBlock));
    return;
  }
  const std::uint64_t key = block_key(address, context);
  std::uint32_t* sharers = blocks_.find(key);
  if (sharers == nullptr) return;  // Its context has been destroyed meanwhile.
  context.spare += footprint(allocation.bytes);
  if (--*sharers != 0) return;
  blocks_.erase(key);
  context.spare = minus(context.spare, kBlock);
  refund_cost(allocation, kBlock);
}

void Allocations::refund_all(Context& context) {
  pointers_.erase_if([&](CUdeviceptr address, const Allocation& allocation) {
    if (allocation.context == &context) release(address, allocation);
    return allocation.context == &context;
  });
  arrays_.erase_if([&](std::uint64_t, const Allocation& array) {
    if (array.context == &context) context.gpu->refund(array.bytes);
    return array.context == &context;
  });
  context.spare = 0;
}

}  // namespace gpuslice::quota
