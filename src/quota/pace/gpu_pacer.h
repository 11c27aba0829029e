// A Governor bound to one real GPU, for all the threads of a process.
#pragma once

#include <functional>

#include "quota/log.h"
#include "quota/pace/driver.h"
#include "quota/pace/governor.h"
#include "quota/pace/page_file.h"
#include "quota/process.h"

namespace gpuslice::quota::pace {

// Thread-safe. Its lock is never held across a sleep, a launch or the recording of an event, any of
// which might wait for a kernel that waits for another thread's launch.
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

  void look_for_strangers(Nanos now) {
    if (!locked(&Governor::suspects_strangers, now)) return;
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
        "jobs' "
        "shares take it all; see `gpuslice ls`, and use --compute or another GPU",
        process_.terms.get().name.data());
  }

 private:
  Share share() const { return {gpu_.terms().compute, process_.terms.get().burst != 0}; }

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

}  // namespace gpuslice::quota::pace
