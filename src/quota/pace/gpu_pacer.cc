#include "quota/pace/gpu_pacer.h"

#include "quota/log.h"

namespace gpuslice::quota::pace {
namespace {

constexpr Nanos kStarvationPeriod = 3 * kSecond;

Account& account_in(ledger::GpuRecord& record) {
  static_assert(sizeof(Account) <= ledger::kPacingSize);
  return *reinterpret_cast<Account*>(record.pacing.data());
}

// The job's one StallBoard is in the ledger's first record, whichever GPUs this process sees.
Books books_of(const Gpu& gpu) {
  return {.account = account_in(gpu.record()),
          .stalls = account_in(source.view().head().gpus[0]).stalls,
          .busy_ns = gpu.record().busy_ns,
          .held = gpu.record().held};
}

}  // namespace

GpuPacer::GpuPacer(Process& process, Gpu& gpu, std::uint64_t seed)
    : process_(process),
      gpu_(gpu),
      page_(process.terms.get(), gpu.terms().uuid.data()),
      governor_(instruments_, page_, books_of(gpu), seed) {}

template <typename Step>
auto GpuPacer::locked(Step step) {
  struct Restore {
    DriverInstruments& instruments;
    ~Restore() { instruments.restore_thread(); }
  };
  const Locked locked(lock_);
  const Restore restore{instruments_};
  governor_.set_share(share());
  return step();
}

Permit GpuPacer::admit(const Request& request, bool& needs_watcher) {
  std::optional<Permit> permit = locked([&] { return governor_.admit(request); });
  if (permit) return *permit;

  // The watcher may be stuck in NVML, and the guarantee must not lapse with it.
  if (monotonic_now() - announced_at_ > 2 * TurnPage::kAnnounceEvery) announce();
  for (Alarm alarm{};; sleep(alarm)) {
    locked([&] {
      permit = governor_.retry(request, alarm.at);
      alarm.bell = governor_.bell();
      needs_watcher = permit && governor_.next_tick() < watched_at_;
    });
    if (permit) return *permit;
  }
}

void GpuPacer::launched(Sample& sample, Outcome outcome) {
  locked([&] { governor_.launched(sample, outcome); });
}

bool GpuPacer::begins_timing() {
  return locked([&] { return governor_.begins_timing(); });
}

void GpuPacer::forget(std::optional<CUcontext> context) {
  locked([&] { governor_.forget(context); });
}

GpuPacer::Alarm GpuPacer::tick() {
  return locked([&] {
    governor_.tick();
    return Alarm{watched_at_ = governor_.next_tick(), governor_.bell()};
  });
}

void GpuPacer::announce() {
  announced_at_ = monotonic_now();
  has_company_ = locked([&] { return governor_.announce() && !share().is_fraction(); });
}

void GpuPacer::look_for_strangers() {
  if (!locked([&] { return governor_.suspects_strangers(); })) return;
  const Nanos now = monotonic_now();
  const std::optional<Usage> usage = sample_usage(gpu_, std::min(now - sampled_at_, kSecond));
  if (!usage) return;
  sampled_at_ = now;
  locked([&] { governor_.observe(*usage); });
}

void GpuPacer::warn_if_starving() {
  const Nanos now = monotonic_now();
  if (now - judged_at_ < kStarvationPeriod) return;
  const std::uint64_t total = gpu_.record().held.total_ns;
  const auto held = static_cast<Nanos>(total - std::exchange(held_when_judged_, total));
  const Nanos period = now - std::exchange(judged_at_, now);
  if (share().is_guaranteed() || held < period - period / 20) return;
  judged_at_ = kNever;
  log(Level::kWarning,
      "slice \"%s\" is getting almost no time on its GPU, because it has no compute share and "
      "other "
      "jobs' shares take all of it; see `gpuslice ls`, and use --compute or another GPU",
      process_.terms.get().name.data());
}

void GpuPacer::leave() {
  locked([&] { governor_.leave(); });
}

}  // namespace gpuslice::quota::pace
