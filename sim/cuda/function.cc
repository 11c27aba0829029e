// Questions about a kernel. Each is taken to be a small one, with no static shared memory.
#include <algorithm>

#include "cuda/device.h"
#include "cuda/module.h"

namespace sim::cuda {
namespace {

enum Attribute : uint8_t {
  kMostThreads = 0,
  kRegisters = 4,
  kPtxVersion = 5,
  kBinaryVersion = 6,
  kMostDynamicSharedMemory = 8,
  kCarveout = 9,
  kAttributeCount = 16,
};

int get(const FunctionAttributes& chosen, int which, int gpu) {
  require(which >= 0 && which < kAttributeCount);
  if (const auto found = chosen.find(which); found != chosen.end()) return found->second;
  switch (which) {
    case kMostThreads:
      return kThreadsInBlock;
    case kRegisters:
      return 32;
    case kPtxVersion:
    case kBinaryVersion:
      return static_cast<int>(process().machine.get(Knob::capability, gpu));
    case kMostDynamicSharedMemory:
      return kSharedMemoryInBlock;
    case kCarveout:
      return -1;
    default:
      return 0;
  }
}

// The earlier attributes are the compiler's to set.
void set(FunctionAttributes& chosen, int which, int value) {
  require(which >= kMostDynamicSharedMemory && which < kAttributeCount);
  require(which != kMostDynamicSharedMemory || value <= kOptInSharedMemoryInBlock);
  chosen[which] = value;
}

Function& current_function(Handle handle) { return find_function(handle, current_context()); }

}  // namespace

ENTRY(cuFuncGetAttribute, 2020, (int* out, int which, Handle function)) {
  return report(out, [&] {
    return get(current_function(function).attributes, which, current_context().gpu);
  });
}

ENTRY(cuFuncSetAttribute, 9000, (Handle function, int which, int value)) {
  return call([&] { set(current_function(function).attributes, which, value); });
}

ENTRY(cuKernelGetAttribute, 12000, (int* out, int which, Handle kernel, int ordinal)) {
  return report(out, [&] {
    const int gpu = process().gpu(ordinal);
    return get(find<Kernel>(kernel).attributes[gpu], which, gpu);
  });
}

ENTRY(cuKernelSetAttribute, 12000, (int which, int value, Handle kernel, int ordinal)) {
  return call([&] { set(find<Kernel>(kernel).attributes[process().gpu(ordinal)], which, value); });
}

// It is only a preference.
ENTRY(cuFuncSetCacheConfig, 3000, (Handle function, unsigned preference)) {
  return call([&] {
    current_function(function);
    require(preference <= 3);
  });
}

ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050,
      (int* out, Handle function, int threads, size_t shared_memory)) {
  return report(out, [&] {
    current_function(function);
    require(threads > 0);
    return std::min(resident_blocks(threads),
                    kSharedMemoryOnSm / std::max<size_t>(shared_memory, 1));
  });
}
ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 7000,
      (int* out, Handle function, int threads, size_t shared_memory, unsigned /*flags*/)) {
  return cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function, threads, shared_memory);
}

ENTRY(cuOccupancyMaxPotentialBlockSize, 6050,
      (int* blocks, int* threads, Handle function, void* /*shared_memory_for*/,
       size_t /*shared_memory*/, int most_threads)) {
  return call([&] {
    current_function(function);
    at(threads) = most_threads > 0 ? std::min(most_threads, kThreadsInBlock) : kThreadsInBlock;
    at(blocks) =
        static_cast<int>(resident_blocks(*threads)) * process().sm_count(current_context().gpu);
  });
}
ENTRY(cuOccupancyMaxPotentialBlockSizeWithFlags, 7000,
      (int* blocks, int* threads, Handle function, void* shared_memory_for, size_t shared_memory,
       int most_threads, unsigned /*flags*/)) {
  return cuOccupancyMaxPotentialBlockSize(blocks, threads, function, shared_memory_for,
                                          shared_memory, most_threads);
}

}  // namespace sim::cuda
