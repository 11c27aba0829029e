#pragma once

#include "base/deadline.h"
#include "base/units.h"

namespace gpuslice {

// Memory in use on a GPU that no live process accounts for. Either a process has just died and the
// driver will have it back in a moment, or it belongs to something that we cannot see, such as a
// program outside our container. Only time tells them apart.
class Residue {
 public:
  static constexpr Milliseconds kSettleTime = 3s;
  static constexpr Milliseconds kLongestDoubt = 15s;
  static constexpr Milliseconds kLongestDrain = 2 * kSettleTime;

  // Processes may have ended just before anybody looked, so a new one starts in doubt.
  explicit Residue(Clock::time_point now = {}) : doubtful_until_(now + kLongestDrain) {}

  // `at_least` of it is known not to be a dead process's.
  void observe(Bytes unexplained, Bytes at_least, Clock::time_point now);
  // A job is charged before the driver allocates, and NVML is read before the ledgers. So a live
  // job's charge can explain away a dead one's memory. `at_most` is what is unexplained without the
  // benefit of any such doubt. Call this before observe(), with the same reading.
  void bound(Bytes at_most);
  // How much of `unexplained` to observe, given that up to `slack` of it may have an owner whom
  // NVML does not name. That cannot be what was there before, nor what is `listed` for a stranger.
  Bytes beyond_slack(Bytes unexplained, Bytes slack, Bytes listed) const;
  // Says that a process on this GPU has just ended, so that a rise is no surprise. A stream of such
  // endings puts off belief for kLongestDoubt at most.
  void expect_release(Clock::time_point now);

  Bytes lasting() const { return lasting_; }
  Bytes passing() const { return latest_ - lasting_; }  // until it has lasted kSettleTime
  Bytes draining() const;  // what is passing, or may be for all that can be proved
  bool is_expected() const { return observed_at_ < expected_until_; }

 private:
  Bytes lasting_ = 0;
  Bytes latest_ = 0;
  Bytes least_since_rise_ = 0;
  Clock::time_point risen_at_;
  Clock::time_point observed_at_;
  Clock::time_point expected_until_;

  Bytes bound_ = 0;
  Bytes least_bound_ = INT64_MAX;  // since the last release: the dead's memory only ever falls
  Clock::time_point doubtful_until_;
};

}  // namespace gpuslice
