// A Governor bound to one real GPU, for all the threads of a process.
#pragma once

#include <optional>

#include "quota/pace/driver.h"
#include "quota/pace/governor.h"
#include "quota/pace/page_file.h"
#include "quota/process.h"

namespace gpuslice::quota::pace {

// Thread-safe. Its lock is never held across a sleep, a launch or the recording of an event, any of
// which might wait for a kernel that waits for another thread's launch.
class GpuPacer {
 public:
  GpuPacer(Process& process, Gpu& gpu, std::uint64_t seed);

  // Whether launches on this GPU must be admitted.
  bool is_engaged() const { return share().is_fraction() || has_company_; }

  // Waits for as long as it takes. Sets `needs_watcher` if that must tick sooner than it means to.
  Permit admit(const Request& request, bool& needs_watcher);
  void launched(Sample& sample, Outcome outcome);
  bool begins_timing();
  void forget(std::optional<CUcontext> context);

  // The rest are for the watcher.
  struct Alarm {
    Nanos at;  // kNever if there is nothing to do until a launch has been held
    std::uint32_t bell;
  };
  Alarm tick();
  void sleep(const Alarm& alarm) const { page_.sleep(alarm.bell, governor_.job(), alarm.at); }
  // Ends such a sleep. Takes no lock.
  void rouse() { page_.wake(governor_.job()); }
  void announce();
  void look_for_strangers();
  // Tells the user, once.
  void warn_if_starving();
  void leave();

 private:
  Share share() const { return {gpu_.terms().compute, process_.terms.get().burst != 0}; }
  template <typename Step>
  auto locked(Step step);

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
