// Starting the driver, and the life of contexts.

#include "quota/pace/pacer.h"
#include "quota/process.h"

namespace gpuslice::quota {
namespace {

// Charges what `create()` brings into being, and calls `undo()` if that does not fit. It runs with
// the GPU's context lock held. Only the driver knows the cost, so nothing is refused in advance.
template <typename Create, typename Undo>
CUresult create_charged(Job& job, Gpu& gpu, bool is_primary, const CUcontext* handle, Create create,
                        Undo undo) {
  job.locked([&] { gpu.expect_context(true); });
  const Listing before = gpu.list();
  CUresult result = create();
  Context* context = nullptr;
  {
    const Locked locked(job.lock);
    if (result == CUDA_SUCCESS) context = job.obtain_context(gpu, is_primary);
    if (context != nullptr) {
      if (handle != nullptr) context->handle = *handle;
      context->users = is_primary ? context->users + 1 : 1;
      if (!context->is_charged) result = job.charge_context(*context, &before);
    }
    gpu.expect_context(false);
  }
  if (context == nullptr || result == CUDA_SUCCESS) return result;

  undo();
  const Locked locked(job.lock);
  --context->users;
  job.refund_context(*context);
  return result == CUDA_ERROR_OUT_OF_MEMORY ? gpu.refuse(context->bytes, " for a context") : result;
}

template <typename Create>
CUresult create_context(CUcontext* handle, CUdevice device, Create create) {
  return with_job(create, [&](Job& job) {
    Gpu* gpu = job.gpu(device);
    if (gpu == nullptr) return create();
    const Locked serial(job.context_locks[device]);
    return create_charged(job, *gpu, false, handle, create, [&] {
      REAL(cuCtxDestroy_v2)(std::exchange(*handle, nullptr));
    });
  });
}

enum class Ending { kOneUser, kAllUsers };

template <typename Destroy>
CUresult destroy_context(CUcontext handle, Ending ending, Destroy destroy) {
  return if_running(destroy, [&](Job& job) {
    Context* context = job.locked([&] { return job.find_context(handle); });
    if (context == nullptr) pace::context_ending(handle);  // A launch does not adopt one.
    if (context == nullptr || context->is_primary) return destroy();
    const Locked serial(job.context_locks[context->gpu->device()]);
    {
      const Locked locked(job.lock);
      if (ending == Ending::kOneUser && context->users > 1) {
        --context->users;
        return destroy();
      }
      context->handle = nullptr;  // Another GPU's next context may have the same handle.
    }
    pace::context_ending(handle);
    const CUresult result = destroy();
    const Locked locked(job.lock);
    context->handle = handle;
    if (result == CUDA_SUCCESS) job.refund_context(*context);
    return result;
  });
}

template <typename Retain, typename Undo>
CUresult retain_primary(Job& job, CUdevice device, const CUcontext* handle, Retain retain,
                        Undo undo) {
  Gpu* gpu = job.gpu(device);
  if (gpu == nullptr) return retain();
  const Locked serial(job.context_locks[device]);
  Context* primary = job.locked([&] { return job.obtain_context(*gpu, true); });
  if (primary == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  if (!job.locked([&] { return primary->is_charged; }) && !is_primary_active(device)) {
    return create_charged(job, *gpu, true, handle, retain, undo);
  }

  const CUresult result = retain();
  if (result != CUDA_SUCCESS) return result;
  const Locked locked(job.lock);
  ++primary->users;
  if (handle != nullptr) primary->handle = *handle;
  // No hook saw it being made. It is in use, so it must not be undone even if it does not fit.
  if (!primary->is_charged) job.charge_context(*primary, nullptr);
  return result;
}

// The driver says whether the context has gone; our count of users only tells when it might.
template <typename Release>
CUresult release_primary(CUdevice device, Ending ending, Release release) {
  return if_running(release, [&](Job& job) {
    Gpu* gpu = job.gpu(device);
    Context* primary =
        gpu != nullptr ? job.locked([&] { return job.obtain_context(*gpu, true); }) : nullptr;
    if (primary == nullptr) return release();
    const Locked serial(job.context_locks[device]);
    if (ending == Ending::kAllUsers || job.locked([&] { return primary->users; }) <= 1) {
      pace::primary_context_ending(*gpu);
    }

    const CUresult result = release();
    if (result != CUDA_SUCCESS) return result;
    const bool is_active = is_primary_active(device);
    const Locked locked(job.lock);
    if (ending == Ending::kOneUser) primary->users = minus(primary->users, 1);
    if (ending == Ending::kAllUsers || !is_active) job.refund_context(*primary);
    return result;
  });
}

}  // namespace
}  // namespace gpuslice::quota

using namespace gpuslice::quota;

CUresult cuInit(unsigned flags) { return Job::start(flags); }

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
  if (Job* job = Job::running(); job != nullptr && result == CUDA_SUCCESS) {
    const Locked locked(job->lock);
    if (Context* context = job->find_context(*handle)) {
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
  return with_job(retain,
                  [&](Job& job) { return retain_primary(job, device, context, retain, undo); });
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
  return with_job(create, [&](Job& job) {
    const CUresult result = retain_primary(job, device, nullptr, create, [&] {
      REAL(cuGreenCtxDestroy)(std::exchange(*green, nullptr));
    });
    if (result != CUDA_SUCCESS) return result;
    const Locked locked(job.lock);
    if (CUdevice* record = job.green_contexts.obtain(key_of(*green))) *record = device;
    job.gpu(device)->expect_overhead();
    return result;
  });
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
  CUdevice device = -1;
  if (Job* job = Job::running()) {
    job->locked([&] { job->green_contexts.take(key_of(green), device); });
    CUcontext context = nullptr;
    if (REAL(cuCtxFromGreenCtx)(&context, green) == CUDA_SUCCESS) pace::context_ending(context);
  }
  return release_primary(device, Ending::kOneUser, [&] { return REAL(cuGreenCtxDestroy)(green); });
}
