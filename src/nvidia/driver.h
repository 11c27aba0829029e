// The CUDA driver. Starting it cannot be undone, and fixes its view of the GPUs from the
// environment, so call this only in a process that exists for the purpose.
#pragma once

#include <vector>

#include "base/gpu_uuid.h"
#include "base/units.h"

namespace gpuslice::nvidia {

struct CudaDevice {
  GpuUuid uuid;  // An instance may be spelled as a GPU is, so compare the digits.
  Bytes memory = 0;
};

// The GPUs that CUDA shows this process, by ordinal. With `prove`, it also makes a context on each.
// Throws an Error that names the call that failed.
std::vector<CudaDevice> cuda_devices(bool prove);

}  // namespace gpuslice::nvidia
