// The little that gpuslice uses of the private table through which nvidia-smi lists processes.
//
// No header declares it. This is how nvidia-smi 535.261 and 550.163 call it, and how NVIDIA's own
// mock of NVML (github.com/NVIDIA/k8s-test-infra) serves nvidia-smi 580.65.
#pragma once

#include <array>
#include <cstddef>

#include "abi/nvml.h"

inline constexpr unsigned kFirstKnownDriver = 535;
inline constexpr unsigned kLastKnownDriver = 580;

inline constexpr std::array<unsigned char, 16> kPrivateNvmlTableId = {
    0xc4, 0xfe, 0x3e, 0x6c, 0xc9, 0x8f, 0x6c, 0x4e, 0xa3, 0x27, 0xee, 0x69, 0x6e, 0x12, 0xf7, 0xc4};

struct PrivateProcessInfo {
  unsigned pid;
  unsigned long long usedGpuMemory;
  unsigned gpuInstanceId;
  unsigned computeInstanceId;
  unsigned long long usedGpuCcProtectedMemory;
  char name[4096];
};
static_assert(sizeof(PrivateProcessInfo) == 4128);

using PrivateProcessList = nvmlReturn_t (*)(nvmlDevice_t, unsigned*, PrivateProcessInfo*);

// The start of the table.
struct PrivateNvmlTable {
  std::size_t size;  // of all of it
  std::array<void*, 212> others;
  PrivateProcessList compute_processes;
  PrivateProcessList mps_processes;
  PrivateProcessList graphics_processes;
};

extern "C" [[gnu::visibility("default")]] nvmlReturn_t nvmlInternalGetExportTable(
    const void** table, const void* id);
