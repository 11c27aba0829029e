// Streams and events.
#include <bit>

#include "cudart/runtime.h"

using namespace stand_in;

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned flags, int priority) {
  return in_context(DRIVER(cuStreamCreateWithPriority), out, flags, priority);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) {
  return in_context(DRIVER(cuStreamCreate), out, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t* out) { return cudaStreamCreateWithFlags(out, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return in_context(DRIVER(cuStreamDestroy), stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return in_context(DRIVER(cuStreamQuery), stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return in_context(DRIVER(cuStreamSynchronize), stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* out) {
  return in_context(DRIVER(cuStreamGetPriority), stream, out);
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* out) {
  return in_context(DRIVER(cuStreamGetFlags), stream, out);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return in_context(DRIVER(cuStreamWaitEvent), stream, event, flags);
}

// The two kinds of callback differ only in the name of their error's type.
cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data,
                                  unsigned flags) {
  return in_context(DRIVER(cuStreamAddCallback), stream,
                    reinterpret_cast<CUstreamCallback>(callback), data, flags);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return in_context(DRIVER(cuLaunchHostFunc), stream, function, data);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned flags) {
  return in_context(DRIVER(cuEventCreate), out, flags);
}

cudaError_t cudaEventCreate(cudaEvent_t* out) { return cudaEventCreateWithFlags(out, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return without_context(DRIVER(cuEventDestroy), event);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return without_context(DRIVER(cuEventQuery), event);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return without_context(DRIVER(cuEventSynchronize), event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return in_context(DRIVER(cuEventRecord), event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return in_context(DRIVER(cuEventRecordWithFlags), event, stream, flags);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return in_context(DRIVER(cuEventElapsedTime), milliseconds, start, end);
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* out, cudaEvent_t event) {
  return in_context(DRIVER(cuIpcGetEventHandle), reinterpret_cast<CUipcEventHandle*>(out), event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* out, cudaIpcEventHandle_t handle) {
  return in_context(DRIVER(cuIpcOpenEventHandle), out, std::bit_cast<CUipcEventHandle>(handle));
}
