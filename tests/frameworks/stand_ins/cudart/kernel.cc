// The calls that nvcc emits, which crt/host_runtime.h and crt/device_functions.h declare, and those
// that name a kernel or a variable by its address on the host.
//
// Loading is lazy: registering only keeps a record, and a binary goes to the driver when something
// in it is first used.
#include <array>
#include <functional>
#include <mutex>
#include <unordered_map>

#include "cudart/runtime.h"

using namespace stand_in;

namespace {

struct Binary {
  const void* image;
  CUlibrary library = nullptr;
};

struct Symbol {
  Binary* binary;
  const char* name;
  CUkernel kernel = nullptr;
};

std::mutex registry_mutex;

// Never destroyed, since exit handlers launch kernels.
std::unordered_map<const void*, Symbol>& registry() {
  static auto& symbols = *new std::unordered_map<const void*, Symbol>;
  return symbols;
}

void add_symbol(void** binary, const void* host, const char* name) {
  const std::lock_guard lock(registry_mutex);
  registry().insert_or_assign(host, Symbol{reinterpret_cast<Binary*>(binary), name});
}

CUresult load(Binary& binary) {
  if (binary.library != nullptr) return CUDA_SUCCESS;
  return DRIVER(cuLibraryLoadData)(&binary.library, binary.image, nullptr, nullptr, 0, nullptr,
                                   nullptr, 0);
}

// The driver takes a CUkernel wherever it takes a CUfunction. An address that was never registered
// is taken to be such a handle already.
CUresult find_function(const void* host, CUfunction* out) {
  const std::lock_guard lock(registry_mutex);
  const auto found = registry().find(host);
  if (found == registry().end()) {
    *out = static_cast<CUfunction>(const_cast<void*>(host));
    return CUDA_SUCCESS;
  }
  auto& [binary, name, kernel] = found->second;
  if (kernel == nullptr) {
    CUkernel loaded = nullptr;
    CUresult result = load(*binary);
    if (result == CUDA_SUCCESS) result = DRIVER(cuLibraryGetKernel)(&loaded, binary->library, name);
    if (result == CUDA_SUCCESS) result = DRIVER(cuKernelGetFunction)(out, loaded);
    if (result != CUDA_SUCCESS) return result;
    kernel = loaded;
  }
  *out = reinterpret_cast<CUfunction>(kernel);
  return CUDA_SUCCESS;
}

template <typename Call>
cudaError_t with_function(const void* host, const Call& call) {
  return in_context([&] {
    CUfunction function = nullptr;
    const CUresult result = find_function(host, &function);
    return result != CUDA_SUCCESS ? result : call(function);
  });
}

// What is between <<< and >>>. They nest, since a kernel's arguments may launch other kernels.
struct Configuration {
  uint3 grid, block;
  size_t shared_memory;
  cudaStream_t stream;
};
thread_local std::array<Configuration, 16> configurations;
thread_local size_t depth = 0;

}  // namespace

// Only nvcc can read the headers that declare these.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-declarations"
// NOLINTBEGIN(bugprone-reserved-identifier): the names are NVIDIA's.
extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  struct Wrapper {  // As in fatbinary_section.h.
    int magic, version;
    const void* image;
  };
  return reinterpret_cast<void**>(new Binary{static_cast<Wrapper*>(wrapper)->image});
}

void __cudaRegisterFatBinaryEnd(void** /*binary*/) {}
// It is called as the process exits, which frees everything.
void __cudaUnregisterFatBinary(void** /*binary*/) {}

char __cudaInitModule(void** binary) {
  const std::lock_guard lock(registry_mutex);
  return static_cast<char>(in_context(load, std::ref(*reinterpret_cast<Binary*>(binary))) ==
                           cudaSuccess);
}

void __cudaRegisterFunction(void** binary, const char* host, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  add_symbol(binary, host, name);
}

void __cudaRegisterVar(void** binary, char* host, char*, const char* name, int, size_t, int, int) {
  add_symbol(binary, host, name);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory,
                                     cudaStream_t stream) {
  configurations.at(depth++) = {grid, block, shared_memory, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory,
                                       cudaStream_t* stream) {
  const Configuration& top = configurations.at(--depth);
  *grid = top.grid;
  *block = top.block;
  *shared_memory = top.shared_memory;
  *stream = top.stream;
  return cudaSuccess;
}

// The caller keeps the answer even if loading fails, so loading is left to the launch.
cudaError_t __cudaGetKernel(cudaKernel_t* out, const void* host) {
  *out = static_cast<cudaKernel_t>(const_cast<void*>(host));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_memory, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_memory, stream);
}
}
// NOLINTEND(bugprone-reserved-identifier)
#pragma GCC diagnostic pop

cudaError_t cudaLaunchKernel(const void* host, dim3 grid, dim3 block, void** arguments,
                             size_t shared_memory, cudaStream_t stream) {
  return with_function(host, [&](CUfunction function) {
    return DRIVER(cuLaunchKernel)(function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                                  shared_memory, stream, arguments, nullptr);
  });
}

cudaError_t cudaLaunchCooperativeKernel(const void* host, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_memory, cudaStream_t stream) {
  return with_function(host, [&](CUfunction function) {
    return DRIVER(cuLaunchCooperativeKernel)(function, grid.x, grid.y, grid.z, block.x, block.y,
                                             block.z, shared_memory, stream, arguments);
  });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* wanted, const void* host,
                                void** arguments) {
  const CUlaunchConfig config{
      .gridDimX = wanted->gridDim.x,
      .gridDimY = wanted->gridDim.y,
      .gridDimZ = wanted->gridDim.z,
      .blockDimX = wanted->blockDim.x,
      .blockDimY = wanted->blockDim.y,
      .blockDimZ = wanted->blockDim.z,
      .sharedMemBytes = static_cast<unsigned>(wanted->dynamicSmemBytes),
      .hStream = wanted->stream,
      .attrs = reinterpret_cast<CUlaunchAttribute*>(wanted->attrs),
      .numAttrs = wanted->numAttrs,
  };
  return with_function(host, [&](CUfunction function) {
    return DRIVER(cuLaunchKernelEx)(&config, function, arguments, nullptr);
  });
}

cudaError_t cudaFuncSetAttribute(const void* host, cudaFuncAttribute which, int value) {
  return with_function(host, [&](CUfunction function) {
    return DRIVER(cuFuncSetAttribute)(function, static_cast<CUfunction_attribute>(which), value);
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void* host) {
  return with_function(host, [&](CUfunction function) {
    CUresult result = CUDA_SUCCESS;
    const auto read = [&](auto& field, CUfunction_attribute attribute) {
      int value = 0;
      if (result == CUDA_SUCCESS) result = DRIVER(cuFuncGetAttribute)(&value, attribute, function);
      field = value;
    };
    *out = {};
    read(out->maxThreadsPerBlock, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    read(out->sharedSizeBytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    read(out->constSizeBytes, CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES);
    read(out->localSizeBytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
    read(out->numRegs, CU_FUNC_ATTRIBUTE_NUM_REGS);
    read(out->ptxVersion, CU_FUNC_ATTRIBUTE_PTX_VERSION);
    read(out->binaryVersion, CU_FUNC_ATTRIBUTE_BINARY_VERSION);
    read(out->maxDynamicSharedSizeBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    return result;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void* host,
                                                                   int threads,
                                                                   size_t shared_memory,
                                                                   unsigned flags) {
  return with_function(host, [&](CUfunction function) {
    return DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)(out, function, threads,
                                                                        shared_memory, flags);
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void* host, int threads,
                                                          size_t shared_memory) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out, host, threads, shared_memory,
                                                                0);
}

cudaError_t cudaGetSymbolAddress(void** out, const void* host) {
  return in_context([&] {
    const std::lock_guard lock(registry_mutex);
    const auto found = registry().find(host);
    if (found == registry().end()) return CUDA_ERROR_NOT_FOUND;
    const Symbol& symbol = found->second;
    if (const CUresult result = load(*symbol.binary)) return result;
    return DRIVER(cuLibraryGetGlobal)(as_address(out), nullptr, symbol.binary->library,
                                      symbol.name);
  });
}

cudaError_t cudaMemcpyToSymbol(const void* host, const void* from, size_t size, size_t offset,
                               cudaMemcpyKind kind) {
  void* start = nullptr;
  if (const cudaError_t error = cudaGetSymbolAddress(&start, host)) return error;
  return cudaMemcpy(static_cast<char*>(start) + offset, from, size, kind);
}
