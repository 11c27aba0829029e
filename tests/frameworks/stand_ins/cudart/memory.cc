#include <array>
#include <bit>

#include "cudart/runtime.h"

using namespace stand_in;

// Unlike the driver, the runtime grants a size of zero.
cudaError_t cudaMalloc(void** out, size_t size) {
  *out = nullptr;
  return in_context(
      [&] { return size > 0 ? DRIVER(cuMemAlloc)(as_address(out), size) : CUDA_SUCCESS; });
}

cudaError_t cudaMallocManaged(void** out, size_t size, unsigned flags) {
  return in_context(DRIVER(cuMemAllocManaged), as_address(out), size, flags);
}

cudaError_t cudaFree(void* memory) { return in_context(DRIVER(cuMemFree), address_of(memory)); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return in_context(DRIVER(cuMemGetInfo), free, total);
}

cudaError_t cudaMallocAsync(void** out, size_t size, cudaStream_t stream) {
  return in_context(DRIVER(cuMemAllocAsync), as_address(out), size, stream);
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  return in_context(DRIVER(cuMemFreeAsync), address_of(memory), stream);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* out, int device) {
  return without_context(DRIVER(cuDeviceGetDefaultMemPool), out, device);
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* out, int device) {
  return without_context(DRIVER(cuDeviceGetMemPool), out, device);
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* out) {
  return without_context(DRIVER(cuMemPoolGetAttribute), pool,
                         static_cast<CUmemPool_attribute>(which), out);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  return without_context(DRIVER(cuMemPoolSetAttribute), pool,
                         static_cast<CUmemPool_attribute>(which), value);
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* access,
                                 size_t count) {
  return without_context(DRIVER(cuMemPoolSetAccess), pool,
                         reinterpret_cast<const CUmemAccessDesc*>(access), count);
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) {
  return without_context(DRIVER(cuMemPoolTrimTo), pool, keep);
}

cudaError_t cudaDeviceGetGraphMemAttribute(int device, cudaGraphMemAttributeType which, void* out) {
  return without_context(DRIVER(cuDeviceGetGraphMemAttribute), device,
                         static_cast<CUgraphMem_attribute>(which), out);
}

cudaError_t cudaDeviceGraphMemTrim(int device) {
  return without_context(DRIVER(cuDeviceGraphMemTrim), device);
}

cudaError_t cudaHostAlloc(void** out, size_t size, unsigned flags) {
  return in_context(DRIVER(cuMemHostAlloc), out, size, flags);
}

cudaError_t cudaMallocHost(void** out, size_t size) { return cudaHostAlloc(out, size, 0); }

cudaError_t cudaFreeHost(void* memory) {
  return in_context(
      [&] { return memory != nullptr ? DRIVER(cuMemFreeHost)(memory) : CUDA_SUCCESS; });
}

cudaError_t cudaHostRegister(void* memory, size_t size, unsigned flags) {
  return in_context(DRIVER(cuMemHostRegister), memory, size, flags);
}

cudaError_t cudaHostUnregister(void* memory) {
  return in_context(DRIVER(cuMemHostUnregister), memory);
}

cudaError_t cudaHostGetDevicePointer(void** out, void* memory, unsigned flags) {
  return in_context(DRIVER(cuMemHostGetDevicePointer), as_address(out), memory, flags);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  int managed = 0;
  std::array which = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER,
                      CU_POINTER_ATTRIBUTE_IS_MANAGED};
  std::array<void*, which.size()> places = {&out->type, &out->device,
                                            static_cast<void*>(&out->devicePointer),
                                            static_cast<void*>(&out->hostPointer), &managed};
  const cudaError_t error = without_context(DRIVER(cuPointerGetAttributes), which.size(),
                                            which.data(), places.data(), address_of(pointer));
  if (managed != 0) out->type = cudaMemoryTypeManaged;
  return error;
}

// Addresses are unified, so the driver works out each copy's direction.
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  return in_context(DRIVER(cuMemcpy), address_of(to), address_of(from), size);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return in_context(DRIVER(cuMemcpyAsync), address_of(to), address_of(from), size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t stream) {
  const CUDA_MEMCPY2D rectangle{
      .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
      .srcDevice = address_of(from),
      .srcPitch = from_pitch,
      .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
      .dstDevice = address_of(to),
      .dstPitch = to_pitch,
      .WidthInBytes = width,
      .Height = height,
  };
  return in_context(DRIVER(cuMemcpy2DAsync), &rectangle, stream);
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return in_context(DRIVER(cuMemsetD8), address_of(to), value, size);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return in_context(DRIVER(cuMemsetD8Async), address_of(to), value, size, stream);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* out, void* memory) {
  return in_context(DRIVER(cuIpcGetMemHandle), reinterpret_cast<CUipcMemHandle*>(out),
                    address_of(memory));
}

cudaError_t cudaIpcOpenMemHandle(void** out, cudaIpcMemHandle_t handle, unsigned flags) {
  return in_context(DRIVER(cuIpcOpenMemHandle), as_address(out),
                    std::bit_cast<CUipcMemHandle>(handle), flags);
}

cudaError_t cudaIpcCloseMemHandle(void* memory) {
  return in_context(DRIVER(cuIpcCloseMemHandle), address_of(memory));
}
