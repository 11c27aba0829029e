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

  // `at_least` of it is known not to be a dead process's.
  void observe(Bytes unexplained, Bytes at_least, Clock::time_point now);
  // How much of `unexplained` to observe, given that up to `slack` of it may have an owner whom
  // NVML does not name. That cannot be what was there before, nor what is `listed` for a stranger.
  Bytes beyond_slack(Bytes unexplained, Bytes slack, Bytes listed) const;
  // Says that a process on this GPU has just ended, so that a rise is no surprise. A stream of such
  // endings puts off belief for kLongestDoubt at most.
  void expect_release(Clock::time_point now);

  Bytes lasting() const { return lasting_; }
  Bytes passing() const { return latest_ - lasting_; }  // until it has lasted kSettleTime
  bool is_expected() const { return observed_at_ < expected_until_; }

 private:
  Bytes lasting_ = 0;
  Bytes latest_ = 0;
  Bytes least_since_rise_ = 0;
  Clock::time_point risen_at_;
  Clock::time_point observed_at_;
  Clock::time_point expected_until_;
};

}  // namespace gpuslice
