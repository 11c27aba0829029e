// The other two ways in which a program finds the driver's functions: cuGetProcAddress and dlsym.
//
// Both ask the real thing first, and swap in a hook only for the very function that it stands for.
// So the driver decides which version of a call a program gets, and whether it exists at all.

#include <dlfcn.h>

#include <cstring>
#include <string_view>

#include "abi/private_nvml.h"
#include "quota/log.h"
#include "quota/real.h"
#include "quota/source.h"

namespace gpuslice::quota {
namespace {

// clang-format off
#define GPUSLICE_HOOKS(X) \
  X(cuArray3DCreate) X(cuArray3DCreate_v2) X(cuArrayCreate) X(cuArrayCreate_v2) X(cuArrayDestroy) \
  X(cuCtxAttach) X(cuCtxCreate) X(cuCtxCreate_v2) X(cuCtxCreate_v3) X(cuCtxCreate_v4) \
  X(cuCtxDestroy) X(cuCtxDestroy_v2) X(cuCtxDetach) X(cuCtxSetLimit) X(cuCtxSynchronize) \
  X(cuCtxSynchronize_v2) X(cuDeviceGraphMemTrim) X(cuDevicePrimaryCtxRelease) \
  X(cuDevicePrimaryCtxRelease_v2) X(cuDevicePrimaryCtxReset) X(cuDevicePrimaryCtxReset_v2) \
  X(cuDevicePrimaryCtxRetain) X(cuDeviceTotalMem) X(cuDeviceTotalMem_v2) X(cuEventCreate) \
  X(cuEventElapsedTime) X(cuEventElapsedTime_v2) \
  X(cuEventRecord) X(cuEventRecordWithFlags) X(cuEventRecordWithFlags_ptsz) X(cuEventRecord_ptsz) \
  X(cuEventSynchronize) X(cuFuncLoad) X(cuGetProcAddress) X(cuGetProcAddress_v2) \
  X(cuGraphExecDestroy) X(cuGraphInstantiate) X(cuGraphInstantiateWithFlags) \
  X(cuGraphInstantiateWithParams) X(cuGraphInstantiateWithParams_ptsz) X(cuGraphInstantiate_v2) \
  X(cuGraphLaunch) X(cuGraphLaunch_ptsz) X(cuGraphUpload) X(cuGraphUpload_ptsz) \
  X(cuGreenCtxCreate) X(cuGreenCtxDestroy) X(cuInit) X(cuKernelGetFunction) X(cuLaunch) \
  X(cuLaunchCooperativeKernel) X(cuLaunchCooperativeKernelMultiDevice) \
  X(cuLaunchCooperativeKernel_ptsz) X(cuLaunchGrid) X(cuLaunchGridAsync) X(cuLaunchKernel) \
  X(cuLaunchKernelEx) X(cuLaunchKernelEx_ptsz) X(cuLaunchKernel_ptsz) X(cuLibraryGetGlobal) \
  X(cuLibraryGetKernel) X(cuLibraryGetModule) X(cuLibraryLoadData) X(cuLibraryLoadFromFile) \
  X(cuLibraryUnload) X(cuMemAlloc) X(cuMemAllocAsync) X(cuMemAllocAsync_ptsz) \
  X(cuMemAllocFromPoolAsync) X(cuMemAllocFromPoolAsync_ptsz) X(cuMemAllocManaged) \
  X(cuMemAllocPitch) X(cuMemAllocPitch_v2) X(cuMemAlloc_v2) X(cuMemCreate) X(cuMemFree) \
  X(cuMemFreeAsync) X(cuMemFreeAsync_ptsz) X(cuMemFree_v2) X(cuMemGetDefaultMemPool) \
  X(cuMemGetInfo) X(cuMemGetInfo_v2) X(cuMemGetMemPool) X(cuMemMap) X(cuMemPoolCreate) \
  X(cuMemPoolDestroy) X(cuMemPoolTrimTo) X(cuMemRelease) X(cuMemRetainAllocationHandle) \
  X(cuMemUnmap) X(cuMipmappedArrayCreate) X(cuMipmappedArrayDestroy) X(cuModuleGetFunction) \
  X(cuModuleGetGlobal_v2) X(cuModuleLoad) X(cuModuleLoadData) X(cuModuleLoadDataEx) \
  X(cuModuleLoadFatBinary) X(cuModuleUnload) X(cuStreamSynchronize) X(cuStreamSynchronize_ptsz) \
  X(nvmlDeviceGetAccountingPids) X(nvmlDeviceGetAccountingStats) \
  X(nvmlDeviceGetComputeRunningProcesses) X(nvmlDeviceGetComputeRunningProcesses_v2) \
  X(nvmlDeviceGetComputeRunningProcesses_v3) X(nvmlDeviceGetCount) X(nvmlDeviceGetCount_v2) \
  X(nvmlDeviceGetGraphicsRunningProcesses) X(nvmlDeviceGetGraphicsRunningProcesses_v2) \
  X(nvmlDeviceGetGraphicsRunningProcesses_v3) X(nvmlDeviceGetHandleByIndex) \
  X(nvmlDeviceGetHandleByIndex_v2) X(nvmlDeviceGetHandleByPciBusId) \
  X(nvmlDeviceGetHandleByPciBusId_v2) X(nvmlDeviceGetHandleBySerial) X(nvmlDeviceGetHandleByUUID) \
  X(nvmlDeviceGetHandleByUUIDV) X(nvmlDeviceGetIndex) X(nvmlDeviceGetMPSComputeRunningProcesses) \
  X(nvmlDeviceGetMPSComputeRunningProcesses_v2) X(nvmlDeviceGetMPSComputeRunningProcesses_v3) \
  X(nvmlDeviceGetMemoryInfo) X(nvmlDeviceGetMemoryInfo_v2) \
  X(nvmlDeviceGetMigDeviceHandleByIndex) X(nvmlDeviceGetProcessUtilization) \
  X(nvmlDeviceGetProcessesUtilizationInfo) X(nvmlDeviceGetRunningProcessDetailList) \
  X(nvmlInternalGetExportTable)
// clang-format on

#define GPUSLICE_NAME(function) #function,
#define GPUSLICE_ADDRESS(function) reinterpret_cast<void*>(&::function),
constexpr std::array kHookNames{GPUSLICE_HOOKS(GPUSLICE_NAME)};
void* const hooks[] = {GPUSLICE_HOOKS(GPUSLICE_ADDRESS)};

std::optional<std::size_t> find_hook(const char* name) {
  if (name == nullptr || (name[0] != 'c' && name[0] != 'n')) return std::nullopt;
  const auto* found =
      std::ranges::lower_bound(kHookNames, std::string_view(name), {},
                               [](const char* text) { return std::string_view(text); });
  if (found == kHookNames.end() || std::strcmp(*found, name) != 0) return std::nullopt;
  return found - kHookNames.begin();
}
static_assert(std::ranges::is_sorted(kHookNames, {},
                                     [](const char* text) { return std::string_view(text); }));

// The hook that stands for a function of libcuda's, or null.
void* hook_for(const void* function) {
  static constinit std::array<std::atomic<void*>, kHookNames.size()> real{};
  static constinit std::atomic<bool> is_filled = false;
  if (!is_filled) {
    for (std::size_t hook = 0; hook < kHookNames.size(); ++hook) {
      if (kHookNames[hook][0] == 'c') real[hook] = find_real(kHookNames[hook], Loading::kNever);
    }
    is_filled = true;
  }
  const auto* found = std::find(real.begin(), real.end(), function);
  return found != real.end() ? hooks[found - real.begin()] : nullptr;
}

CUresult substitute(CUresult result, const char* name, void** function) {
  if (result != CUDA_SUCCESS || function == nullptr || *function == nullptr) return result;
  if (void* hook = hook_for(*function)) {
    *function = hook;
    return result;
  }
  *function = gate::guard(name, *function);
  if (find_hook(name) && source.open() == CUDA_SUCCESS && source.origin() != Origin::kNone) {
    log(Level::kWarning,
        "the driver has a version of %s that this library does not know, so calls to it are not "
        "limited; upgrade gpuslice",
        name);
  }
  return result;
}

// dlsym for the name of a hook. The real dlsym goes last, so that dlerror() tells what it found.
void* find_hooked(void* handle, const char* name) {
  void* const hook = hooks[*find_hook(name)];  // NOLINT(bugprone-unchecked-optional-access)
  void* const real = find_real(name, Loading::kNever);
  void* const found = real_dlsym()(handle, name);
  if (real != nullptr) return found == real ? hook : found;
  // With no such function in the driver, our export must not make it seem that there is one.
  void* volatile next = found == hook ? real_dlsym()(RTLD_NEXT, name) : found;  // Not a tail call.
  return next;
}

// The same for any other function of the driver's.
void* find_unhooked(void* handle, const char* name) {
  void* const real = find_real(name, Loading::kNever);
  void* const found = real_dlsym()(handle, name);
  if (real != nullptr) return found == real ? gate::guard(name, real) : found;
  void* volatile next = found == gate::forwarder_of(name) ? real_dlsym()(RTLD_NEXT, name) : found;
  return next;
}

// A later driver has functions that we have no name for. Those need a door too.
bool is_unhooked(const char* name) {
  if (name == nullptr || name[0] != 'c' || name[1] != 'u' || name[2] < 'A' || name[2] > 'Z') {
    return false;
  }
  return gate::forwarder_of(name) != nullptr ||
         (gate::is_wanted() && find_real(name, Loading::kNever) != nullptr);
}

// dlsym(RTLD_NEXT) for a caller that has only the driver behind it.
void* find_in_place_of_real(void*, const char* name) {
  if (const auto hook = find_hook(name)) return hooks[*hook];
  return gate::guard(name, find_real(name, Loading::kNever));
}

}  // namespace

// dlsym.S jumps to what this returns.
extern "C" Dlsym gpuslice_route_dlsym(void* handle, const char* name, const void* caller) {
  const bool is_hooked = find_hook(name).has_value();
  if (!is_hooked && !is_unhooked(name)) return real_dlsym();
  if (handle != RTLD_NEXT) return is_hooked ? find_hooked : find_unhooked;
  // RTLD_NEXT is how an interposer reaches what lies behind it, and depends on who is asking. For
  // one that was loaded after this library, that can be the driver itself.
  return is_real_next_after(caller, name) ? find_in_place_of_real : real_dlsym();
}

}  // namespace gpuslice::quota

using namespace gpuslice::quota;

CUresult cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  return substitute(REAL(cuGetProcAddress)(name, function, version, flags), name, function);
}

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  return substitute(REAL(cuGetProcAddress_v2)(name, function, version, flags, status), name,
                    function);
}
