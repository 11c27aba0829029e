// Plain, pitched and managed memory; every way to free a pointer; and the size of the GPU.

#include "quota/hooks/pools.h"
#include "quota/process.h"

namespace gpuslice::quota {
namespace {

constexpr std::uint64_t kUsualPitch = 512;

void free_unwanted(CUdeviceptr address) { REAL(cuMemFree_v2)(address); }
void free_unwanted(CUdeviceptr_v1 address) { REAL(cuMemFree)(address); }

enum class Kind { kPinned, kManaged };

// `expected` is the size as far as it is known before `allocate()`, and `actual()` is the size
// after.
template <Kind kKind = Kind::kPinned, typename Address, typename Allocate, typename Actual>
CUresult allocate_charged(Address* address, std::uint64_t expected, Allocate allocate,
                          Actual actual) {
  return with_process(allocate, [&](Process& process) {
    const CUcontext handle = current_handle();
    Context* context = nullptr;
    std::optional<std::uint64_t> reserved;
    if (address != nullptr && expected != 0) {
      const Locked locked(process.lock);
      context = process.current_context(handle);
      if (context != nullptr) reserved = Allocations::reserve(*context, expected);
      if (context != nullptr && !reserved) return context->gpu->refuse(expected);
    }
    const CUresult result = allocate();
    if (!reserved) return result;  // The driver has rejected it, in its own words.
    {
      const Locked locked(process.lock);
      if (result != CUDA_SUCCESS) {
        Allocations::cancel(*context, *reserved);
        return result;
      }
      const Allocation allocation{context, actual(), kKind == Kind::kManaged};
      if (process.allocations.add(*address, allocation, *reserved)) return result;
    }
    free_unwanted(std::exchange(*address, 0));
    return process.locked([&] { return context->gpu->refuse(actual()); });
  });
}

template <Kind kKind = Kind::kPinned, typename Address, typename Allocate>
CUresult allocate_plain(Address* address, std::uint64_t bytes, Allocate allocate) {
  return allocate_charged<kKind>(address, bytes, allocate, [=] { return bytes; });
}

template <typename Address, typename Size, typename Allocate>
CUresult allocate_pitched(Address* address, Size* pitch, Size width, Size height,
                          Allocate allocate) {
  return allocate_charged(address, times(round_up(width, kUsualPitch), height), allocate,
                          [=] { return times(*pitch, height); });
}

enum class Freed { kAtOnce, kInStreamOrder };

// Either kind of free takes either kind of pointer.
template <Freed kWhen = Freed::kAtOnce, typename Free>
CUresult free_charged(CUdeviceptr address, Free free) {
  return if_running(free, [&](Process& process) {
    Allocation allocation{};
    Pool* pool = nullptr;
    {
      const Locked locked(process.lock);
      if (!process.allocations.take(address, allocation)) pool = take_pooled(process, address);
      if (kWhen == Freed::kInStreamOrder && allocation.context != nullptr) {
        allocation.context->gpu->begin_release();
      }
    }
    const CUresult result = free();
    const Locked locked(process.lock);
    if (allocation.context == nullptr) {
      if (pool != nullptr) finish_pooled_free(process, *pool, address, result);
    } else if (result != CUDA_SUCCESS) {
      process.allocations.put_back(address, allocation);
    } else if constexpr (kWhen == Freed::kAtOnce) {
      process.allocations.refund(address, allocation);
    } else {
      process.allocations.refund_when_gone(address, allocation);
      process.expect_release();
    }
    return result;
  });
}

// The original calls give as much as their 32 bits can.
template <typename Size>
void put(Size* destination, std::uint64_t bytes) {
  if (destination != nullptr) *destination = std::min<std::uint64_t>(bytes, ~Size{0});
}

// The room under the cap is free only as far as the card has it: a program outside gpuslice can
// take memory that was granted, and HAMi's limits can add up to more than there is.
template <typename Size>
CUresult get_info(CUresult (*real)(Size*, Size*), Size* free, Size* total) {
  const auto ask = [=] { return real(free, total); };
  return with_process(ask, [&](Process& process) {
    Gpu* gpu = process.current_gpu();
    if (gpu == nullptr || !gpu->is_capped()) return ask();
    Size free_on_card = 0;
    Size card = 0;
    if (const CUresult error = real(&free_on_card, &card)) return error;
    const std::uint64_t size = gpu->shown_size();
    const std::uint64_t room = minus(size, process.locked([&] { return gpu->job_total(); }));
    // In a slice, the agent has found the room by a better figure.
    const bool has_room = room <= free_on_card ||
                          (source.origin() == Origin::kSlice && gpu->understates_free_memory());
    put(free, has_room ? room : free_on_card);
    put(total, size);
    return CUDA_SUCCESS;
  });
}

template <typename Size, typename Ask>
CUresult get_total(Size* total, CUdevice device, Ask ask) {
  return with_process(ask, [&](Process& process) {
    const CUresult result = ask();
    if (Gpu* gpu = process.gpu(device); gpu != nullptr && result == CUDA_SUCCESS) {
      put(total, gpu->shown_size());
    }
    return result;
  });
}

}  // namespace
}  // namespace gpuslice::quota

using namespace gpuslice::quota;

CUresult cuMemAlloc(CUdeviceptr_v1* address, unsigned bytes) {
  return allocate_plain(address, bytes, [=] { return REAL(cuMemAlloc)(address, bytes); });
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  return allocate_plain(address, bytes, [=] { return REAL(cuMemAlloc_v2)(address, bytes); });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t bytes, unsigned flags) {
  return allocate_plain<Kind::kManaged>(
      address, bytes, [=] { return REAL(cuMemAllocManaged)(address, bytes, flags); });
}

CUresult cuMemAllocPitch(CUdeviceptr_v1* address, unsigned* pitch, unsigned width, unsigned height,
                         unsigned element) {
  return allocate_pitched(address, pitch, width, height, [=] {
    return REAL(cuMemAllocPitch)(address, pitch, width, height, element);
  });
}

CUresult cuMemAllocPitch_v2(CUdeviceptr* address, size_t* pitch, size_t width, size_t height,
                            unsigned element) {
  return allocate_pitched(address, pitch, width, height, [=] {
    return REAL(cuMemAllocPitch_v2)(address, pitch, width, height, element);
  });
}

CUresult cuMemFree(CUdeviceptr_v1 address) {
  return free_charged(address, [=] { return REAL(cuMemFree)(address); });
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  return free_charged(address, [=] { return REAL(cuMemFree_v2)(address); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return free_charged<Freed::kInStreamOrder>(address,
                                             [=] { return REAL(cuMemFreeAsync)(address, stream); });
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) {
  return free_charged<Freed::kInStreamOrder>(
      address, [=] { return REAL(cuMemFreeAsync_ptsz)(address, stream); });
}

CUresult cuMemGetInfo(unsigned* free, unsigned* total) {
  return get_info(REAL(cuMemGetInfo), free, total);
}

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  return get_info(REAL(cuMemGetInfo_v2), free, total);
}

CUresult cuDeviceTotalMem(unsigned* total, CUdevice device) {
  return get_total(total, device, [=] { return REAL(cuDeviceTotalMem)(total, device); });
}

CUresult cuDeviceTotalMem_v2(size_t* total, CUdevice device) {
  return get_total(total, device, [=] { return REAL(cuDeviceTotalMem_v2)(total, device); });
}
