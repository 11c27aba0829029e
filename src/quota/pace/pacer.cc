#include "quota/pace/pacer.h"

#include <cxxabi.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <bit>
#include <cstring>

#include "ledger/pulse.h"
#include "quota/pace/gpu_pacer.h"

namespace gpuslice::quota::pace {
namespace {

// Long enough for a slow call of NVML's, which should end before exit() tears NVML down.
constexpr Nanos kExitDeadline = kSecond;

// Differs between any two processes, even those forked from one parent or in two PID namespaces.
std::uint64_t draw_seed() {
  std::uint64_t random = 0;
  std::memcpy(&random, reinterpret_cast<const void*>(getauxval(AT_RANDOM)), sizeof(random));
  return mix(mix(random, getpid()), monotonic_now());
}

// A GpuPacer for each of the job's GPUs, and the thread that works them between launches: it
// measures what finishes, hands on the turn of an idle process, and watches for neighbours.
class Watcher {
 public:
  // At the first call, starts it. Null if there is no memory.
  static Watcher* obtain(Process& process) {
    if (Watcher* watcher = running()) return watcher;
    const KeepErrno keep;
    const Locked locked(starting_);
    if (Watcher* watcher = running()) return watcher;

    auto* pacers = allocate<GpuPacer>(process.gpus().size());
    Watcher* watcher = pacers != nullptr ? make<Watcher>() : nullptr;
    if (watcher == nullptr) {
      deallocate(pacers);
      log(Level::kError, "out of host memory: this launch is not held to the compute limit");
      return nullptr;
    }
    watcher->pacers_ = pacers;
    for (Gpu& gpu : process.gpus()) {
      new (&pacers[watcher->count_]) GpuPacer(process, gpu, draw_seed());
      pacers[watcher->count_++].announce();
    }
    watcher->start();
    running_.store(watcher, std::memory_order_release);
    return watcher;
  }

  static Watcher* running() { return running_.load(std::memory_order_acquire); }
  static void abandon() {
    running_ = nullptr;
    starting_.unlock();
  }

  std::span<GpuPacer> pacers() const { return {pacers_, count_}; }
  bool is_engaged() const { return std::ranges::any_of(pacers(), &GpuPacer::is_engaged); }

  // Ends its sleep, of either kind.
  void poke() {
    ++pokes_;
    wake_all(&pokes_);
    for (GpuPacer& pacer : pacers()) pacer.rouse();
  }

  // Call at each launch. Exit handlers run newest first, and the driver, the runtime and NVML may
  // add theirs until there is a context. The thread calls none of them before the first launch.
  void stop_at_exit() {
    if (life_ != kRunning || will_stop_.load(kRelaxed) || will_stop_.exchange(true)) return;
    const auto handler = [](void* self) { return self == running() ? running()->stop() : void(); };
    abi::__cxa_atexit(handler, this, nullptr);
  }

 private:
  enum Life : std::uint32_t { kRunning, kStopping, kStopped };

  void start() {
    life_ = kRunning;
    const auto body = [](void* self) -> void* {
      static_cast<Watcher*>(self)->run();
      return nullptr;
    };
    if (const int error = ledger::start_thread(body, this)) {
      life_ = kStopped;
      log(Level::kWarning,
          "cannot start a thread: %s; the compute limit holds, but the GPU is handed on slowly",
          std::strerror(error));
    }
  }

  void run() {
    prctl(PR_SET_NAME, "gpuslice-pacer");
    prctl(PR_SET_TIMERSLACK, kMicrosecond);  // The GPU idles while a wake-up is late.
    for (Nanos announce_at = 0;;) {
      const std::uint32_t pokes = pokes_;
      if (life_ != kRunning) break;
      if (const Nanos now = monotonic_now(); now >= announce_at) {
        announce_at = now + TurnPage::kAnnounceEvery;
        for (GpuPacer& pacer : pacers()) {
          pacer.announce();
          pacer.look_for_strangers(now);
          pacer.warn_if_starving(now);
        }
        if (is_engaged()) launch_gate.unpaced = UINT64_MAX;
      }
      GpuPacer::Alarm first{kNever};
      const GpuPacer* soonest = nullptr;
      for (GpuPacer& pacer : pacers()) {
        const GpuPacer::Alarm alarm = pacer.tick();
        if (alarm.at >= first.at) continue;
        first = alarm;
        soonest = &pacer;
      }
      if (soonest != nullptr) soonest->sleep(first);
      if (soonest == nullptr) sleep_on(&pokes_, pokes, announce_at);
    }
    for (GpuPacer& pacer : pacers()) pacer.locked(&Governor::leave);
    life_ = kStopped;
    wake_all(&life_);
  }

  // Takes no lock, since exit() may have been called by a signal handler that interrupted a launch.
  void stop() {
    const KeepErrno keep;
    life_ = kStopping;
    poke();
    const Nanos deadline = monotonic_now() + kExitDeadline;
    while (life_ == kStopping && monotonic_now() < deadline) sleep_on(&life_, kStopping, deadline);
  }

  static inline constinit std::atomic<Watcher*> running_ = nullptr;
  static inline constinit Lock starting_;

  GpuPacer* pacers_ = nullptr;
  std::size_t count_ = 0;
  std::atomic<std::uint32_t> pokes_ = 0;
  std::atomic<Life> life_ = kStopped;
  std::atomic<bool> will_stop_ = false;
};

// An error counts too: the legacy stream gives one while a stream that it waits for captures.
bool is_running_work(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return REAL(cuStreamIsCapturing)(stream, &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE;
}

bool has_limit(const Process& process) {
  return std::ranges::any_of(process.gpus(),
                             [](const Gpu& gpu) { return gpu.terms().compute != 0; });
}

// Null if work given to the stream is not paced. Otherwise fills in `named`.
GpuPacer* pacer_of(Process& process, CUstream stream, Stream& named) {
  Watcher* watcher = Watcher::running();
  if (watcher == nullptr || !is_running_work(stream) ||
      REAL(cuStreamGetCtx)(stream, &named.context) != CUDA_SUCCESS) {
    return nullptr;
  }
  named.handle = stream == CU_STREAM_PER_THREAD ? pthread_self() : key_of(stream);
  const Gpu* gpu = process.gpu_of(stream);
  if (gpu == nullptr || !watcher->pacers()[gpu->device()].is_engaged()) return nullptr;
  watcher->stop_at_exit();
  return &watcher->pacers()[gpu->device()];
}

void tell_each(auto method, auto... arguments) {
  const KeepErrno keep;
  if (const Watcher* watcher = Watcher::running())
    for (GpuPacer& pacer : watcher->pacers()) pacer.locked(method, arguments...);
}

}  // namespace

void started(Process& process) {
  if (source.origin() == Origin::kSlice && has_limit(process)) applies(process);
}

bool applies(Process& process) {
  if (process.terms.get().mode == ledger::Mode::kOverlap) return false;
  // Without an agent nothing is guaranteed, so a job that has no limit has nobody to yield to.
  if (source.origin() != Origin::kSlice && !has_limit(process)) return false;
  const Watcher* watcher = Watcher::obtain(process);
  return watcher == nullptr || watcher->is_engaged();
}

PacedLaunch::PacedLaunch(Process& process, const Work& work) : stream_(work.stream) {
  const KeepErrno keep;
  Request request{.kernel = mix(mix(0, key_of(work.handle)), std::bit_width(work.blocks)) | 1};
  pacer_ = pacer_of(process, stream_, request.stream);
  if (pacer_ != nullptr) sample_ = pacer_->admit(request, needs_watcher_).sample;
  if (sample_ == nullptr) return;
  // Another thread may have begun a capture during a wait.
  if (!is_running_work(stream_)) {
    pacer_->locked(&Governor::launched, *std::exchange(sample_, nullptr), Outcome::kNotRun);
    return;
  }
  recorded_ = REAL(cuEventRecord)(sample_->start->handle, stream_);
  sample_->started_call = monotonic_now();
}

void PacedLaunch::finish(CUresult result) {
  if (sample_ == nullptr && !needs_watcher_) return;
  const KeepErrno keep;
  if (sample_ != nullptr && result != CUDA_SUCCESS) {
    pacer_->locked(&Governor::launched, *sample_, Outcome::kNotRun);
  } else if (sample_ != nullptr) {
    sample_->launched_at = monotonic_now();
    if (recorded_ == CUDA_SUCCESS) recorded_ = REAL(cuEventRecord)(sample_->end->handle, stream_);
    sample_->closed_at = monotonic_now();
    const bool is_measured = recorded_ == CUDA_SUCCESS;
    if (!is_measured) warn_unmeasured("record", recorded_);
    pacer_->locked(&Governor::launched, *sample_,
                   is_measured ? Outcome::kMeasured : Outcome::kUnmeasured);
  }
  if (needs_watcher_) Watcher::running()->poke();
}

void timed_event_ahead(Process& process, CUstream stream) {
  const KeepErrno keep;
  Request request{};
  bool needs_watcher = false;
  GpuPacer* pacer = pacer_of(process, stream, request.stream);
  if (pacer != nullptr && pacer->locked(&Governor::begins_timing))
    pacer->admit(request, needs_watcher);
  if (needs_watcher) Watcher::running()->poke();
}

void timing_ended() { tell_each(&Governor::end_timing); }
void context_ending(CUcontext context) { tell_each(&Governor::forget, context); }

// NVIDIA says that a reset destroys all of the process's resources on the GPU.
void primary_context_ending(const Gpu& gpu) {
  const KeepErrno keep;
  if (const Watcher* watcher = Watcher::running())
    watcher->pacers()[gpu.device()].locked(&Governor::forget, std::nullopt);
}

void forked() { Watcher::abandon(); }

}  // namespace gpuslice::quota::pace
