// Calls after which the driver holds more or less for its own needs: modules, libraries and limits.
// None says how much, so each is followed by a measurement.

#include "quota/process.h"

namespace gpuslice::quota {
namespace {

template <typename Load, typename Made, typename Undo>
CUresult load_measured(const char* purpose, Load load, Made made, Undo undo) {
  return with_process(
      load, [&](Process& process) { return admit_overhead(process, purpose, load, made, undo); });
}

template <typename Load>
CUresult load_module(CUmodule* module, Load load) {
  const auto made = [=] { return Code{key_of(*module), current_handle()}; };
  return load_measured(" for a module", load, made, [=] {
    REAL(cuModuleUnload)(std::exchange(*module, nullptr));
  });
}

template <typename Load>
CUresult load_library(CUlibrary* library, Load load) {
  const auto made = [=] { return Code{key_of(*library), nullptr}; };
  return load_measured(" for a library", load, made, [=] {
    REAL(cuLibraryUnload)(std::exchange(*library, nullptr));
  });
}

template <typename Unload>
CUresult unload_measured(const void* handle, Unload unload) {
  return if_running(unload, [&](Process& process) {
    process.begin_release();
    if (const CUresult error = unload()) return error;
    process.forget_code(key_of(handle));
    process.measure_all();
    return CUDA_SUCCESS;
  });
}

// With lazy loading, code takes memory when it is first looked up, or at the launch that follows.
// Programs look up thousands of kernels, so the measurement waits for the next allocation or query.
// Some look one up for every launch, so a handle that was seen lately does not count.
template <typename Handle>
CUresult after_lookup(CUresult result, const Handle* found) {
  static constinit std::array<std::atomic<Handle>, 509> seen{};
  Process* process = Process::running();
  if (process == nullptr || result != CUDA_SUCCESS || found == nullptr) return result;
  if (seen[std::bit_cast<std::uint64_t>(*found) % seen.size()].exchange(*found) != *found) {
    process->expect_overhead();
  }
  return result;
}

}  // namespace
}  // namespace gpuslice::quota

using namespace gpuslice::quota;

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  return load_module(module, [=] { return REAL(cuModuleLoad)(module, path); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return load_module(module, [=] { return REAL(cuModuleLoadData)(module, image); });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  return load_module(
      module, [=] { return REAL(cuModuleLoadDataEx)(module, image, count, options, values); });
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return load_module(module, [=] { return REAL(cuModuleLoadFatBinary)(module, image); });
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option* jit_options,
                           void** jit_values, unsigned jit_count, CUlibraryOption* options,
                           void** values, unsigned count) {
  return load_library(library, [=] {
    return REAL(cuLibraryLoadData)(library, image, jit_options, jit_values, jit_count, options,
                                   values, count);
  });
}

CUresult cuLibraryLoadFromFile(CUlibrary* library, const char* path, CUjit_option* jit_options,
                               void** jit_values, unsigned jit_count, CUlibraryOption* options,
                               void** values, unsigned count) {
  return load_library(library, [=] {
    return REAL(cuLibraryLoadFromFile)(library, path, jit_options, jit_values, jit_count, options,
                                       values, count);
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return unload_measured(module, [=] { return REAL(cuModuleUnload)(module); });
}

CUresult cuLibraryUnload(CUlibrary library) {
  return unload_measured(library, [=] { return REAL(cuLibraryUnload)(library); });
}

// The stack, the heap and the printf buffer are in the GPU's memory.
CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
  size_t before = 0;
  const bool is_known = REAL(cuCtxGetLimit)(&before, limit) == CUDA_SUCCESS;
  const auto made = [=] {  // A limit has no handle, and no handle has the top byte set.
    const CUcontext context = current_handle();
    return Code{key_of(context) ^ (limit + std::uint64_t{1}) << 56, context};
  };
  return load_measured(
      " for a context's limit", [=] { return REAL(cuCtxSetLimit)(limit, value); }, made,
      [=] {
        if (is_known) REAL(cuCtxSetLimit)(limit, before);
      });
}

CUresult cuFuncLoad(CUfunction function) {
  const CUresult result = REAL(cuFuncLoad)(function);
  if (Process* process = Process::running()) process->expect_overhead();
  return result;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return after_lookup(REAL(cuModuleGetFunction)(function, module, name), function);
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr* address, size_t* bytes, CUmodule module,
                              const char* name) {
  return after_lookup(REAL(cuModuleGetGlobal_v2)(address, bytes, module, name), address);
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  return after_lookup(REAL(cuKernelGetFunction)(function, kernel), function);
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  return after_lookup(REAL(cuLibraryGetKernel)(kernel, library, name), kernel);
}

CUresult cuLibraryGetModule(CUmodule* module, CUlibrary library) {
  return after_lookup(REAL(cuLibraryGetModule)(module, library), module);
}

CUresult cuLibraryGetGlobal(CUdeviceptr* address, size_t* bytes, CUlibrary library,
                            const char* name) {
  return after_lookup(REAL(cuLibraryGetGlobal)(address, bytes, library, name), address);
}
