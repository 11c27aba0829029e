#include "nvidia/driver.h"

#include <algorithm>

#include "abi/cuda.h"
#include "abi/cuda_functions.h"
#include "nvidia/library.h"

#define CUDA(function, ...) \
  cuda_library().call<decltype(function)>(#function, CUDA_ERROR_NOT_SUPPORTED, __VA_ARGS__)
#define CHECK_CUDA(function, ...) check(#function, CUDA(function, __VA_ARGS__))

namespace gpuslice::nvidia {
namespace {

const Library& cuda_library() {
  static const Library loaded("libcuda.so.1");
  return loaded;
}

void check(const char* function, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  CUDA(cuGetErrorName, result, &name);
  throw Error(Code::kGpuFault, fmt::format("{} failed with {} ({})", function,
                                           name != nullptr ? name : "an error", int(result)));
}

// The second version, from CUDA 11.4, gives a MIG instance's UUID where the first gives its
// parent's.
GpuUuid uuid_of(CUdevice device) {
  CUuuid first{};
  CHECK_CUDA(cuDeviceGetUuid, &first, device);
  CUuuid uuid = first;
  CUDA(cuDeviceGetUuid_v2, &uuid, device);
  std::string text = std::ranges::equal(uuid.bytes, first.bytes) ? "GPU" : "MIG";
  for (int i = 0; i < 16; ++i) {
    const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text +=
        fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return {text};
}

}  // namespace

std::vector<CudaDevice> cuda_devices(bool prove) {
  const CUresult started = CUDA(cuInit, 0U);
  // CUDA_VISIBLE_DEVICES can hide every GPU, by naming none or by naming one twice.
  if (!prove && (started == CUDA_ERROR_NO_DEVICE || started == CUDA_ERROR_INVALID_DEVICE)) {
    return {};
  }
  check("cuInit", started);
  int count = 0;
  CHECK_CUDA(cuDeviceGetCount, &count);
  std::vector<CudaDevice> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    std::size_t memory = 0;
    CHECK_CUDA(cuDeviceGet, &device, ordinal);
    CHECK_CUDA(cuDeviceTotalMem_v2, &memory, device);
    devices.push_back({uuid_of(device), static_cast<Bytes>(memory)});
    if (!prove) continue;
    CUcontext context = nullptr;
    CHECK_CUDA(cuDevicePrimaryCtxRetain, &context, device);
    CHECK_CUDA(cuDevicePrimaryCtxRelease_v2, device);
  }
  return devices;
}

}  // namespace gpuslice::nvidia
