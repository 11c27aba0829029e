// Starting the driver, and the life of contexts.

#include "quota/pace/pacer.h"
#include "quota/process.h"

namespace gpuslice::quota {
namespace {

// Charges what `create()` brings into being, and calls `undo()` if that does not fit. It runs with
// the GPU's context lock held. Only the driver knows the cost, so nothing is refused in advance.
template <typename Create, typename Undo>
CUresult create_charged(Process& process, Gpu& gpu, bool is_primary, const CUcontext* handle,
                        Create create, Undo undo) {
  const Listing before = gpu.list();
  process.locked([&] { gpu.begin_context(); });
  CUresult result = create();
  Context* context = nullptr;
  {
    const Locked locked(process.lock);
    if (result == CUDA_SUCCESS) context = process.obtain_context(gpu, is_primary);
    if (context != nullptr) {
      if (handle != nullptr) context->handle = *handle;
      context->users = is_primary ? context->users + 1 : 1;
      if (!context->is_charged) result = process.charge_context(*context, &before);
    }
    gpu.end_context();
  }
  if (context == nullptr || result == CUDA_SUCCESS) return result;

  undo();
  const Locked locked(process.lock);
  --context->users;
  process.refund_context(*context);
  return result == CUDA_ERROR_OUT_OF_MEMORY ? gpu.refuse(context->bytes, " for a context") : result;
}

template <typename Create>
CUresult create_context(CUcontext* handle, CUdevice device, Create create) {
  return with_process(create, [&](Process& process) {
    Gpu* gpu = process.gpu(device);
    if (gpu == nullptr) return create();
    const Locked serial(process.context_locks[device]);
    return create_charged(process, *gpu, false, handle, create, [&] {
      REAL(cuCtxDestroy_v2)(std::exchange(*handle, nullptr));
    });
  });
}

enum class Ending { kOneUser, kAllUsers };

template <typename Destroy>
CUresult destroy_context(CUcontext handle, Ending ending, Destroy destroy) {
  return if_running(destroy, [&](Process& process) {
    Context* context = process.locked([&] { return process.find_context(handle); });
    if (context == nullptr) pace::context_ending(handle);  // A launch does not adopt one.
    if (context == nullptr || context->is_primary) return destroy();
    const Locked serial(process.context_locks[context->gpu->device()]);
    {
      const Locked locked(process.lock);
      if (ending == Ending::kOneUser && context->users > 1) {
        --context->users;
        return destroy();
      }
      context->handle = nullptr;  // Another GPU's next context may have the same handle.
    }
    pace::context_ending(handle);
    const CUresult result = destroy();
    const Locked locked(process.lock);
    context->handle = handle;
    if (result == CUDA_SUCCESS) process.refund_context(*context);
    return result;
  });
}

template <typename Retain, typename Undo>
CUresult retain_primary(Process& process, CUdevice device, const CUcontext* handle, Retain retain,
                        Undo undo) {
  Gpu* gpu = process.gpu(device);
  if (gpu == nullptr) return retain();
  const Locked serial(process.context_locks[device]);
  Context* primary = process.locked([&] { return process.obtain_context(*gpu, true); });
  if (primary == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  if (!process.locked([&] { return primary->is_charged; }) && !is_primary_active(device)) {
    return create_charged(process, *gpu, true, handle, retain, undo);
  }

  const CUresult result = retain();
  if (result != CUDA_SUCCESS) return result;
  const Locked locked(process.lock);
  ++primary->users;
  if (handle != nullptr) primary->handle = *handle;
  // No hook saw it being made. It is in use, so it must not be undone even if it does not fit.
  if (!primary->is_charged) process.charge_context(*primary, nullptr);
  return result;
}

// The driver says whether the context has gone; our count of users only tells when it might.
template <typename Release>
CUresult release_primary(CUdevice device, Ending ending, Release release) {
  return if_running(release, [&](Process& process) {
    Gpu* gpu = process.gpu(device);
    Context* primary = gpu != nullptr
                           ? process.locked([&] { return process.obtain_context(*gpu, true); })
                           : nullptr;
    if (primary == nullptr) return release();
    const Locked serial(process.context_locks[device]);
    if (ending == Ending::kAllUsers || process.locked([&] { return primary->users; }) <= 1) {
      pace::primary_context_ending(*gpu);
    }

    const CUresult result = release();
    if (result != CUDA_SUCCESS) return result;
    const bool is_active = is_primary_active(device);
    const Locked locked(process.lock);
    if (ending == Ending::kOneUser) primary->users = minus(primary->users, 1);
    if (ending == Ending::kAllUsers || !is_active) process.refund_context(*primary);
    return result;
  });
}

}  // namespace
}  // namespace gpuslice::quota

using namespace gpuslice::quota;

CUresult cuInit(unsigned flags) { return Process::start(flags); }

CUresult cuCtxCreate(CUcontext* context, unsigned flags, CUdevice device) {
  return create_context(context, device, [&] { return REAL(cuCtxCreate)(context, flags, device); });
}

CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device) {
  return create_context(context, device,
                        [&] { return REAL(cuCtxCreate_v2)(context, flags, device); });
}

CUresult cuCtxCreate_v3(CUcontext* context, CUexecAffinityParam* affinities, int count,
                        unsigned flags, CUdevice device) {
  return create_context(context, device, [&] {
    return REAL(cuCtxCreate_v3)(context, affinities, count, flags, device);
  });
}

CUresult cuCtxCreate_v4(CUcontext* context, CUctxCreateParams* parameters, unsigned flags,
                        CUdevice device) {
  return create_context(context, device,
                        [&] { return REAL(cuCtxCreate_v4)(context, parameters, flags, device); });
}

CUresult cuCtxDestroy(CUcontext context) {
  return destroy_context(context, Ending::kAllUsers, [&] { return REAL(cuCtxDestroy)(context); });
}

CUresult cuCtxDestroy_v2(CUcontext context) {
  return destroy_context(context, Ending::kAllUsers,
                         [&] { return REAL(cuCtxDestroy_v2)(context); });
}

CUresult cuCtxAttach(CUcontext* handle, unsigned flags) {
  const CUresult result = REAL(cuCtxAttach)(handle, flags);
  if (Process* process = Process::running(); process != nullptr && result == CUDA_SUCCESS) {
    const Locked locked(process->lock);
    if (Context* context = process->find_context(*handle)) {
      context->users += context->is_primary ? 0 : 1;
    }
  }
  return result;
}

CUresult cuCtxDetach(CUcontext context) {
  return destroy_context(context, Ending::kOneUser, [&] { return REAL(cuCtxDetach)(context); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const auto retain = [&] { return REAL(cuDevicePrimaryCtxRetain)(context, device); };
  // After a reset the context still has its earlier users, so a release alone would not end it.
  const auto undo = [&] {
    *context = nullptr;
    REAL(cuDevicePrimaryCtxReset_v2)(device);
    REAL(cuDevicePrimaryCtxRelease_v2)(device);
  };
  return with_process(retain, [&](Process& process) {
    return retain_primary(process, device, context, retain, undo);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return release_primary(device, Ending::kOneUser,
                         [&] { return REAL(cuDevicePrimaryCtxRelease)(device); });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return release_primary(device, Ending::kOneUser,
                         [&] { return REAL(cuDevicePrimaryCtxRelease_v2)(device); });
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return release_primary(device, Ending::kAllUsers,
                         [&] { return REAL(cuDevicePrimaryCtxReset)(device); });
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  return release_primary(device, Ending::kAllUsers,
                         [&] { return REAL(cuDevicePrimaryCtxReset_v2)(device); });
}

// A green context is a user of its GPU's primary context.
CUresult cuGreenCtxCreate(CUgreenCtx* green, CUdevResourceDesc resources, CUdevice device,
                          unsigned flags) {
  const auto create = [&] { return REAL(cuGreenCtxCreate)(green, resources, device, flags); };
  return with_process(create, [&](Process& process) {
    const CUresult result = retain_primary(process, device, nullptr, create, [&] {
      REAL(cuGreenCtxDestroy)(std::exchange(*green, nullptr));
    });
    if (result != CUDA_SUCCESS) return result;
    const Locked locked(process.lock);
    if (CUdevice* record = process.green_contexts.obtain(key_of(*green))) *record = device;
    process.gpu(device)->expect_overhead();
    return result;
  });
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
  CUdevice device = -1;
  if (Process* process = Process::running()) {
    process->locked([&] { process->green_contexts.take(key_of(green), device); });
    CUcontext context = nullptr;
    if (REAL(cuCtxFromGreenCtx)(&context, green) == CUDA_SUCCESS) pace::context_ending(context);
  }
  return release_primary(device, Ending::kOneUser, [&] { return REAL(cuGreenCtxDestroy)(green); });
}
