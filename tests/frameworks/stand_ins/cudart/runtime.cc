// The runtime's own state: each thread's last error and device, and the primary contexts.
#include "cudart/runtime.h"

#include <array>
#include <atomic>
#include <mutex>
#include <utility>

namespace stand_in {
namespace {

thread_local cudaError_t last_error = cudaSuccess;
thread_local int chosen_device = 0;

std::mutex retaining;
std::array<std::atomic<CUcontext>, 64> primaries;

// A process retains each primary context once, and never releases it.
CUresult use_primary(int device) {
  if (device < 0 || device >= std::ssize(primaries)) return CUDA_ERROR_INVALID_DEVICE;
  if (primaries[device] == nullptr) {
    const std::lock_guard lock(retaining);
    CUcontext context = primaries[device];
    if (context == nullptr) {
      if (const CUresult result = DRIVER(cuDevicePrimaryCtxRetain)(&context, device)) return result;
    }
    primaries[device] = context;
  }
  const CUresult result = DRIVER(cuCtxSetCurrent)(primaries[device]);
  if (result == CUDA_SUCCESS) chosen_device = device;
  return result;
}

CUresult current_device(int* out) {
  const CUresult result = DRIVER_AS("cuCtxGetDevice", cuCtxGetDevice_v2)(out, nullptr);
  if (result != CUDA_ERROR_INVALID_CONTEXT) return result;
  *out = chosen_device;
  return CUDA_SUCCESS;
}

// The driver knows every code but the one with which the runtime refuses it.
template <typename Describe>
const char* text_for(cudaError_t error, const Describe& describe, const char* too_old) {
  if (error == cudaErrorInsufficientDriver) return too_old;
  const char* text = nullptr;
  describe(static_cast<CUresult>(error), &text);
  return text != nullptr ? text : "unrecognized error code";
}

}  // namespace

cudaError_t finish(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

CUresult initialize() {
  static const CUresult result = [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    if (version / 1000 >= CUDART_VERSION / 1000) return DRIVER(cuInit)(0);
    return static_cast<CUresult>(cudaErrorInsufficientDriver);
  }();
  return result;
}

CUresult enter_context() {
  if (const CUresult result = initialize()) return result;
  CUcontext current = nullptr;
  if (const CUresult result = DRIVER(cuCtxGetCurrent)(&current)) return result;
  return current != nullptr ? CUDA_SUCCESS : use_primary(chosen_device);
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  return text_for(error, DRIVER(cuGetErrorName), "cudaErrorInsufficientDriver");
}

const char* cudaGetErrorString(cudaError_t error) {
  return text_for(error, DRIVER(cuGetErrorString),
                  "CUDA driver version is insufficient for CUDA runtime version");
}

cudaError_t cudaRuntimeGetVersion(int* out) {
  *out = CUDART_VERSION;
  return cudaSuccess;
}

// With no driver, the version is 0.
cudaError_t cudaDriverGetVersion(int* out) {
  if (DRIVER(cuDriverGetVersion)(out) != CUDA_SUCCESS) *out = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  return finish(look_up(name, out, static_cast<int>(version), flags,
                        reinterpret_cast<CUdriverProcAddressQueryResult*>(status)));
}

cudaError_t cudaSetDevice(int device) { return without_context(use_primary, device); }
cudaError_t cudaGetDevice(int* out) { return without_context(current_device, out); }

cudaError_t cudaSetDeviceFlags(unsigned flags) {
  return without_context(DRIVER(cuDevicePrimaryCtxSetFlags), chosen_device, flags);
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return in_context([&] {
    CUcontext own = nullptr;
    const int own_device = chosen_device;
    DRIVER(cuCtxGetCurrent)(&own);
    const CUresult result = use_primary(peer);
    DRIVER(cuCtxSetCurrent)(own);
    chosen_device = own_device;
    return result != CUDA_SUCCESS ? result : DRIVER(cuCtxEnablePeerAccess)(primaries[peer], flags);
  });
}
