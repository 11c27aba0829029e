// How long this process's kernels have been taking. Most launches are charged these figures.
#pragma once

#include "quota/pace/units.h"

namespace gpuslice::quota::pace {

// Names a kernel, or a graph, at roughly one size. Never 0.
using KernelKey = std::uint64_t;

// From this length on, two events cost little beside a kernel, and every run of it is measured.
inline constexpr Nanos kLongKernel = kMillisecond;

struct Price {
  KernelKey key;
  Nanos mean;
  // Near the shortest run. A kernel that waits for another rank takes this long when it need not.
  Nanos least;
  int runs;         // that have been measured, up to 2
  int erratic_for;  // this many more runs, since one was long
  int on_trial;     // for this many more runs, which need the turn and are all measured
  Nanos doubts;     // grows while its runs overrun more often than others' time slices explain
  int waits_for;    // it may wait for another rank for this many more samples, since one did
  bool was_suspected;
  bool call_was_slow;  // the launching call itself, the last time

  // A kernel that has never been measured is taken to be long.
  Nanos expected() const { return runs == 0 ? kLongKernel : mean; }
  bool needs_sample() const { return runs < 2 || erratic_for != 0 || on_trial != 0; }
  bool needs_turn() const { return expected() >= kLongKernel || on_trial != 0; }

  // The program paused after a run that was not measured. It may have been waiting for that run.
  void suspect() {
    if (!std::exchange(was_suspected, true)) erratic_for = std::max(erratic_for, 2000);
  }
  // A run that overran may have had another process's time slice in it, and the likelier so the
  // longer the kernel is. If that is too often the excuse, only a trial can find the right price.
  void doubt(bool overran) {
    if (overran) erratic_for = std::max(erratic_for, 8);
    doubts = std::max<Nanos>(0, doubts + (overran ? kMillisecond : -mean / 2));
    if (doubts >= 16 * kMillisecond) on_trial = 16;
  }
  void learn(Nanos time) {
    if (on_trial == 1) doubts = 0;
    on_trial = std::max(0, on_trial - 1);
    waits_for = std::max(0, waits_for - 1);
    erratic_for = time >= kLongKernel ? 10'000 : std::max(0, erratic_for - 1);
    least = runs == 0 ? time : std::min(time, least + least / 64 + 1);
    mean = runs < 2 ? least : mean + (time - mean) / (mean < kLongKernel ? 8 : 4);
    // Too long a queue is a worse mistake than too short a one.
    if (time >= kLongKernel && time > 2 * mean) mean = time;
    runs = std::min(runs + 1, 2);
  }
};

// A new record may displace another.
class Prices {
 public:
  Price& operator[](KernelKey key) {
    for (std::size_t probe = 0; probe < kProbes; ++probe) {
      Price& record = records_[(key + probe) % records_.size()];
      if (record.key == 0) record.key = key;
      if (record.key == key) return record;
    }
    return records_[(key + displaced_++ % kProbes) % records_.size()] = {.key = key};
  }

 private:
  static constexpr std::size_t kProbes = 8;

  std::array<Price, 4096> records_{};
  std::size_t displaced_ = 0;
};

}  // namespace gpuslice::quota::pace
