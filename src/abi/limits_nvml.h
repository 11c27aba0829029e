// NVML's cap on the memory of a cgroup, from driver 615.
//
// It is later than the nvml.h that the rest is checked against, so a test compares it with NVIDIA's
// Python bindings.
#pragma once

#include "abi/nvml.h"

struct nvmlSetMemoryLimits_v1_t {
  const char* nameSpace;  // the cgroup's directory
  unsigned long long softLimit;
  unsigned long long hardLimit;
};

struct nvmlGetMemoryLimits_v1_t {
  const char* nameSpace;
  unsigned long long softLimit;
  unsigned long long hardLimit;
  unsigned long long currentUsed;
};

extern "C" {
nvmlReturn_t nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t, nvmlSetMemoryLimits_v1_t*);
nvmlReturn_t nvmlDeviceGetMemoryLimits_v1(nvmlDevice_t, nvmlGetMemoryLimits_v1_t*);
}
