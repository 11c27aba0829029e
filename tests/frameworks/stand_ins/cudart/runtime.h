// A stand-in for libcudart. It is written from the toolkit's headers, and does all its work through
// the driver API, whose error codes, attributes and handles have the same values as the runtime's.
#pragma once

#include <cuda_runtime_api.h>

#include "driver.h"

namespace stand_in {

// Returns the result, which becomes the thread's last error unless it is success or "not ready".
cudaError_t finish(CUresult result);

CUresult initialize();
// Leaves the thread with a context: the one that it has, or else its device's primary one.
CUresult enter_context();

// The body of a call that does not make a context, and of one that does.
template <typename Call, typename... Arguments>
cudaError_t without_context(const Call& call, Arguments... arguments) {
  const CUresult ready = initialize();
  return finish(ready != CUDA_SUCCESS ? ready : call(arguments...));
}

template <typename Call, typename... Arguments>
cudaError_t in_context(const Call& call, Arguments... arguments) {
  const CUresult ready = enter_context();
  return finish(ready != CUDA_SUCCESS ? ready : call(arguments...));
}

inline CUdeviceptr* as_address(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

}  // namespace stand_in
