// What the other hooks need of pools.
#pragma once

#include "quota/process.h"

namespace gpuslice::quota {

// Both need the job's lock. The first goes before the driver's free, and returns null if the
// address is not from a pool that is charged. The second goes after it.
Pool* take_pooled(Process& process, CUdeviceptr address);
void finish_pooled_free(Process& process, Pool& pool, CUdeviceptr address, CUresult result);

}  // namespace gpuslice::quota
