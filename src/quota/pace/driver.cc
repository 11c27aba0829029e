#include "quota/pace/driver.h"

#include "quota/log.h"

namespace gpuslice::quota::pace {

void warn_unmeasured(const char* verb, CUresult error) {
  static constinit std::atomic<bool> has_warned = false;
  if (has_warned.exchange(true)) return;
  log(Level::kWarning,
      "cannot %s an event (CUDA error %u), so GPU time is estimated and not measured", verb, error);
}

template <typename Call>
CUresult DriverInstruments::ask(CUcontext context, Call call) {
  if (!relaxed_) relaxed_.emplace();
  const CUresult result = call();
  const bool wants_context = result == CUDA_ERROR_INVALID_CONTEXT && pushed_ != context;
  return wants_context && enter(context) ? call() : result;
}

bool DriverInstruments::enter(CUcontext context) {
  if (!relaxed_) relaxed_.emplace();
  if (pushed_ == context) return true;
  pop();
  if (REAL(cuCtxPushCurrent_v2)(context) == CUDA_SUCCESS) pushed_ = context;
  return pushed_ != nullptr;
}

Event DriverInstruments::create(CUcontext context) {
  Event event = make<EventRecord>(nullptr, context);
  CUresult result = event != nullptr ? CUDA_ERROR_INVALID_CONTEXT : CUDA_ERROR_OUT_OF_MEMORY;
  if (event != nullptr && enter(context)) result = REAL(cuEventCreate)(&event->handle, 0);
  if (result == CUDA_SUCCESS) return event;
  deallocate(event);
  warn_unmeasured("create", result);
  return nullptr;
}

void DriverInstruments::destroy(Event event) {
  ask(event->context, [&] { return REAL(cuEventDestroy_v2)(event->handle); });
  deallocate(event);
}

bool DriverInstruments::is_pending(Event event) {
  const auto query = [&] { return REAL(cuEventQuery)(event->handle); };
  return ask(event->context, query) == CUDA_ERROR_NOT_READY;
}

std::optional<Nanos> DriverInstruments::elapsed(Event from, Event to) {
  float milliseconds = 0;
  const auto subtract = [&] {
    return REAL(cuEventElapsedTime)(&milliseconds, from->handle, to->handle);
  };
  if (ask(to->context, subtract) != CUDA_SUCCESS) return std::nullopt;
  return static_cast<Nanos>(static_cast<double>(milliseconds) * kMillisecond);
}

std::optional<Usage> sample_usage(const Gpu& gpu, Nanos period) {
  const ledger::View& view = source.view();
  nvmlDevice_t device = nullptr;
  if (!view.are_all_identified() ||
      REAL(nvmlDeviceGetHandleByUUID)(gpu.terms().uuid.data(), &device) != NVML_SUCCESS) {
    return std::nullopt;
  }
  Buffer<nvmlProcessUtilizationSample_t> samples(ledger::kMaxProcesses);
  auto count = static_cast<unsigned>(samples.size());
  const auto since = (read_clock(CLOCK_REALTIME) - period) / kMicrosecond;
  if (REAL(nvmlDeviceGetProcessUtilization)(device, samples.begin(), &count, since) !=
      NVML_SUCCESS) {
    return std::nullopt;
  }
  samples.truncate(count);

  Usage usage{};
  std::optional<Listing> running;
  for (const nvmlProcessUtilizationSample_t& sample : samples) {
    const double part = sample.smUtil / 100.0;
    const bool is_own = sample.pid == view.slot().nvml_pid || view.is_claimed(sample.pid);
    if (!is_own && !running) running = gpu.list();
    if (is_own || running->find(sample.pid) == nullptr) {
      usage.own += part;  // One that has ended may have been the job's.
    } else if (part > 0) {
      usage.unpaced += part;
      ++usage.unpaced_count;
    }
  }
  return usage;
}

}  // namespace gpuslice::quota::pace
