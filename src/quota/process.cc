#include "quota/process.h"

namespace gpuslice::quota {

Gpu* Process::current_gpu() const {
  CUdevice device = 0;
  return REAL(cuCtxGetDevice)(&device) == CUDA_SUCCESS ? gpu(device) : nullptr;
}

Gpu* Process::gpu_of(CUstream stream) const {
  if (gpu_count_ == 1) return gpus_;
  CUcontext context = nullptr;
  if (REAL(cuStreamGetCtx)(stream, &context) != CUDA_SUCCESS || context == current_handle() ||
      REAL(cuCtxPushCurrent_v2)(context) != CUDA_SUCCESS) {
    return current_gpu();
  }
  Gpu* gpu = current_gpu();
  REAL(cuCtxPopCurrent_v2)(&context);
  return gpu;
}

void Process::expect_overhead() {
  synchronisations_ = 0;
  for (Gpu& gpu : gpus()) gpu.expect_overhead();
}

// A launch hook is too hot to notice a kernel's first run. So look again after the 1st, 2nd, 4th
// and so on synchronisation since code was last loaded, and in the end stop looking.
void Process::count_synchronisation() {
  if (!std::has_single_bit(++synchronisations_)) return;
  if (expects_release_) measure_all();
  for (Gpu& gpu : gpus()) gpu.expect_overhead();
}

void Process::measure_all() {
  const Locked locked(lock);
  for (Gpu& gpu : gpus()) gpu.measure();
}

Process::Remainders Process::begin_overhead() {
  Remainders before;
  const Locked locked(lock);
  for (const Gpu& gpu : gpus()) before[gpu.device()] = gpu.begin_overhead();
  return before;
}

Process::Excess Process::measure_since(const Remainders& before, Code made) {
  Excess excess;
  const Locked locked(lock);
  for (Gpu& gpu : gpus()) {
    const std::uint64_t bytes = gpu.measure_since(before[gpu.device()], made);
    if (bytes != 0) excess = {&gpu, bytes};
  }
  return excess;
}

void Process::begin_release() {
  const Locked locked(lock);
  for (Gpu& gpu : gpus()) gpu.begin_release();
}

void Process::forget_code(std::uint64_t key) {
  const Locked locked(lock);
  for (Gpu& gpu : gpus()) gpu.forget_code(key);
}

void Process::report_once(CUresult error) {
  const ledger::Terms& now = terms.get();
  if (now.mode == ledger::Mode::kOverlap && !has_reported_mps_.exchange(true)) {
    report_mps_failure(now, error);
  }
}

Context* Process::obtain_context(Gpu& gpu, bool is_primary) {
  for (Context* context = contexts_; context != nullptr; context = context->next) {
    const bool is_free = !context->is_charged && context->handle == nullptr;
    if (context->gpu == &gpu && context->is_primary == is_primary && (is_primary || is_free)) {
      return context;
    }
  }
  const std::uint32_t number = contexts_ != nullptr ? contexts_->number + 1 : 0;
  auto* context = make<Context>(nullptr, &gpu, contexts_, number, is_primary);
  if (context != nullptr) contexts_ = context;
  return context;
}

// A context that no hook saw being made. If the primary context is active, this is that one or a
// green context, whose memory is the primary's. Otherwise it came from an interface that we do not
// know, such as OpenGL's.
Context* Process::adopt_context(CUcontext handle) {
  Gpu* gpu = current_gpu();
  if (gpu == nullptr) return nullptr;
  const bool is_active = is_primary_active(gpu->device());
  Context* context = find_context(handle);
  if (context != nullptr && !is_active) return context;  // It has been reset, and costs nothing.
  if (context == nullptr) context = obtain_context(*gpu, is_active);
  if (context == nullptr || context->is_charged) return context;
  context->handle = handle;
  // It cannot be refused now. If it does not fit, nothing more will.
  charge_context(*context, nullptr);
  return context;
}

CUresult Process::charge_context(Context& context, const Listing* listed) {
  Gpu& gpu = *context.gpu;
  const Listing nobody;
  const Listing& before = listed != nullptr ? *listed : nobody;
  const Listing after = gpu.list();
  const Gpu::ContextCharge charge = gpu.add_context(before, after, listed != nullptr);
  context.bytes = charge.bytes;
  context.is_charged = true;

  if (attachment_ != Attachment::kAttached && attachment_ != Attachment::kDetached) {
    const bool is_attached = confirm_attachment(attachment_, identity_, before, after);
    attachment_ = is_attached ? Attachment::kAttached : Attachment::kDetached;
  }
  if (attachment_ == Attachment::kDetached) {
    report_once(CUDA_SUCCESS);
    return CUDA_ERROR_MPS_CONNECTION_FAILED;
  }
  return charge.fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void Process::refund_context(Context& context) {
  allocations.refund_all(context);
  if (std::exchange(context.is_charged, false)) {
    context.gpu->remove_context(context.handle, context.bytes);
  }
  if (!context.is_primary) context.handle = nullptr;
}

}  // namespace gpuslice::quota
