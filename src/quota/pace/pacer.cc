#include "quota/pace/pacer.h"

#include <cxxabi.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <functional>

#include "ledger/pulse.h"
#include "quota/log.h"
#include "quota/pace/driver.h"
#include "quota/pace/governor.h"
#include "quota/pace/page_file.h"

namespace gpuslice::quota::pace {

// A Governor bound to one real GPU, for all the threads of a process. Its lock is never held across
// a sleep, a launch or the recording of an event, which might all wait for another thread's launch.
class GpuPacer {
 public:
  struct Alarm {
    Nanos at;
    std::uint32_t bell;
  };

  // The job's one StallBoard is in the ledger's first record, whichever GPUs this process sees.
  GpuPacer(Process& process, Gpu& gpu, std::uint64_t seed)
      : process_(process),
        gpu_(gpu),
        page_(process.terms.get(), gpu.terms().uuid.data()),
        governor_(instruments_, page_, Books(gpu.record(), source.view().head().gpus[0]), seed) {}

  // Whether launches on this GPU must be admitted.
  bool is_engaged() const { return share().is_fraction() || has_company_; }

  // Calls a method of the governor's, or a function of it.
  template <typename Step, typename... Arguments>
  auto locked(Step step, Arguments&&... arguments) {
    const Locked locked(lock_);
    const DriverInstruments::Session session{instruments_};
    governor_.set_share(share());
    return std::invoke(step, governor_, std::forward<Arguments>(arguments)...);
  }

  // Waits for as long as it takes. Sets `needs_watcher` if that must tick sooner than it means to.
  Permit admit(const Request& request, bool& needs_watcher) {
    std::optional<Permit> permit = locked(&Governor::admit, request);
    if (permit) return *permit;
    // The watcher may be stuck in NVML, and the guarantee must not lapse with it.
    if (monotonic_now() - announced_at_ > 2 * TurnPage::kAnnounceEvery) announce();
    for (Alarm alarm{};; sleep(alarm)) {
      locked([&](Governor& governor) {
        permit = governor.retry(request, alarm.at);
        alarm.bell = governor.page().bell();
        needs_watcher = permit && governor.next_tick() < watched_at_;
      });
      if (permit) return *permit;
    }
  }

  // The rest are for the watcher.
  Alarm tick() {
    return locked([&](Governor& governor) {
      governor.tick();
      return Alarm{watched_at_ = governor.next_tick(), governor.page().bell()};
    });
  }
  void sleep(const Alarm& alarm) const {
    page_.sleep(alarm.bell, governor_.page().job(), alarm.at);
  }
  // Ends such a sleep. Takes no lock.
  void rouse() { page_.wake(governor_.page().job()); }

  void announce() {
    announced_at_ = monotonic_now();
    has_company_ = locked(&Governor::announce) && !share().is_fraction();
  }

  void look_for_unpaced(Nanos now) {
    if (!locked(&Governor::suspects_unpaced, now)) return;
    if (const std::optional<Usage> usage = sample_usage(gpu_, std::min(now - sampled_at_, kSecond)))
      locked(&Governor::observe, *usage, sampled_at_ = now);
  }

  // Tells the user, once.
  void warn_if_starving(Nanos now) {
    if (now - judged_at_ < 3 * kSecond) return;
    const std::uint64_t total = gpu_.record().held.total_ns;
    const auto held = static_cast<Nanos>(total - std::exchange(held_when_judged_, total));
    if (held < (now - std::exchange(judged_at_, now)) / 20 * 19 || share().is_guaranteed()) return;
    judged_at_ = kNever;
    log(Level::kWarning,
        "slice \"%s\" is getting almost no time on its GPU: it has no compute share, and other "
        "jobs' shares or priorities take it all; see `gpuslice ls`, and use --compute or another "
        "GPU",
        process_.terms.get().name.data());
  }

 private:
  Share share() const {
    return {gpu_.terms().compute, process_.terms.get().burst != 0, gpu_.terms().priority};
  }

  Process& process_;
  Gpu& gpu_;
  PageFile page_;
  std::atomic<bool> has_company_ = false;
  std::atomic<Nanos> announced_at_ = 0;
  Nanos sampled_at_ = 0;
  Nanos watched_at_ = kNever;  // the watcher's next tick
  Nanos judged_at_ = 0;
  std::uint64_t held_when_judged_ = 0;
  Lock lock_;
  DriverInstruments instruments_;
  Governor governor_;
};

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
    const auto body = [](void* self) { return static_cast<Watcher*>(self)->run(); };
    if (const int error = ledger::start_thread(body, this)) {
      life_ = kStopped;
      log(Level::kWarning,
          "cannot start a thread: %s; the compute limit holds, but the GPU is handed on slowly",
          std::strerror(error));
    }
  }

  void* run() {
    prctl(PR_SET_NAME, "gpuslice-pacer");
    prctl(PR_SET_TIMERSLACK, kMicrosecond);  // The GPU idles while a wake-up is late.
    for (Nanos announce_at = 0;;) {
      const std::uint32_t pokes = pokes_;
      if (life_ != kRunning) break;
      if (gate::rest_if_shut()) continue;  // Its seat and its guarantee then lapse.
      if (const Nanos now = monotonic_now(); now >= announce_at) {
        announce_at = now + TurnPage::kAnnounceEvery;
        for (GpuPacer& pacer : pacers()) {
          pacer.announce();
          pacer.look_for_unpaced(now);
          pacer.warn_if_starving(now);
        }
        if (is_engaged()) launch_gate.unpaced = UINT64_MAX;
      }
      GpuPacer::Alarm first{kNever};
      const GpuPacer* soonest = nullptr;
      for (GpuPacer& pacer : pacers()) {
        const GpuPacer::Alarm alarm = pacer.tick();
        if (alarm.at < first.at) std::tie(first, soonest) = std::pair(alarm, &pacer);
      }
      if (soonest != nullptr) soonest->sleep(first);
      if (soonest == nullptr) sleep_on(&pokes_, pokes, announce_at);
    }
    for (GpuPacer& pacer : pacers()) pacer.locked(&Governor::leave);
    life_ = kStopped;
    wake_all(&life_);
    return nullptr;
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

bool has_high_priority(const Process& process) {
  return std::ranges::any_of(process.gpus(),
                             [](const Gpu& gpu) { return gpu.terms().priority > 0; });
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
  if (source.origin() == Origin::kSlice && (has_limit(process) || has_high_priority(process)))
    applies(process);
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
  Outcome outcome = Outcome::kNotRun;
  if (sample_ != nullptr && result == CUDA_SUCCESS) {
    sample_->launched_at = monotonic_now();
    if (recorded_ == CUDA_SUCCESS) recorded_ = REAL(cuEventRecord)(sample_->end->handle, stream_);
    sample_->closed_at = monotonic_now();
    if (recorded_ != CUDA_SUCCESS) warn_unmeasured("record", recorded_);
    outcome = recorded_ == CUDA_SUCCESS ? Outcome::kMeasured : Outcome::kUnmeasured;
  }
  if (sample_ != nullptr) pacer_->locked(&Governor::launched, *sample_, outcome);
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
