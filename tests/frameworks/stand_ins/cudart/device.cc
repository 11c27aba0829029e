#include "cudart/runtime.h"

using namespace stand_in;

namespace {

CUresult read_properties(cudaDeviceProp* out, int device) {
  *out = {};
  CUresult result = DRIVER(cuDeviceGetName)(out->name, sizeof out->name, device);
  if (result == CUDA_SUCCESS) result = DRIVER(cuDeviceGetUuid)(&out->uuid, device);
  if (result == CUDA_SUCCESS) result = DRIVER(cuDeviceTotalMem)(&out->totalGlobalMem, device);
  const auto read = [&](auto& field, CUdevice_attribute attribute) {
    int value = 0;
    if (result == CUDA_SUCCESS) result = DRIVER(cuDeviceGetAttribute)(&value, attribute, device);
    field = value;
  };
  read(out->sharedMemPerBlock, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  read(out->regsPerBlock, CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK);
  read(out->warpSize, CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  read(out->memPitch, CU_DEVICE_ATTRIBUTE_MAX_PITCH);
  read(out->maxThreadsPerBlock, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  read(out->maxThreadsDim[0], CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X);
  read(out->maxThreadsDim[1], CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y);
  read(out->maxThreadsDim[2], CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z);
  read(out->maxGridSize[0], CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
  read(out->maxGridSize[1], CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y);
  read(out->maxGridSize[2], CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z);
  read(out->totalConstMem, CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY);
  read(out->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  read(out->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  read(out->textureAlignment, CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT);
  read(out->multiProcessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  read(out->integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED);
  read(out->canMapHostMemory, CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY);
  read(out->concurrentKernels, CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS);
  read(out->pciBusID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID);
  read(out->pciDeviceID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID);
  read(out->pciDomainID, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID);
  read(out->asyncEngineCount, CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT);
  read(out->unifiedAddressing, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING);
  read(out->memoryBusWidth, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  read(out->l2CacheSize, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  read(out->maxThreadsPerMultiProcessor, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  read(out->streamPrioritiesSupported, CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED);
  read(out->sharedMemPerMultiprocessor, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  read(out->regsPerMultiprocessor, CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR);
  read(out->managedMemory, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY);
  read(out->cooperativeLaunch, CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH);
  read(out->sharedMemPerBlockOptin, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  read(out->maxBlocksPerMultiProcessor, CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR);
  read(out->hostRegisterSupported, CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED);
  read(out->memoryPoolsSupported, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
  return result;
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* out) {
  *out = 0;
  return without_context(DRIVER(cuDeviceGetCount), out);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  return without_context(read_properties, out, device);
}

cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr which, int device) {
  return without_context(DRIVER(cuDeviceGetAttribute), out, static_cast<CUdevice_attribute>(which),
                         device);
}

cudaError_t cudaDeviceGetPCIBusId(char* out, int size, int device) {
  return without_context(DRIVER(cuDeviceGetPCIBusId), out, size, device);
}

cudaError_t cudaDeviceCanAccessPeer(int* out, int device, int peer) {
  return without_context(DRIVER(cuDeviceCanAccessPeer), out, device, peer);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return in_context(DRIVER(cuCtxGetStreamPriorityRange), lowest, highest);
}

cudaError_t cudaDeviceSynchronize() {
  return in_context(DRIVER_AS("cuCtxSynchronize", cuCtxSynchronize_v2), nullptr);
}

cudaError_t cudaDeviceGetLimit(size_t* out, cudaLimit which) {
  return in_context(DRIVER(cuCtxGetLimit), out, static_cast<CUlimit>(which));
}

cudaError_t cudaDeviceSetLimit(cudaLimit which, size_t value) {
  return in_context(DRIVER(cuCtxSetLimit), static_cast<CUlimit>(which), value);
}
