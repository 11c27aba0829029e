#include "policy/residue.h"

#include <algorithm>
#include <utility>

namespace gpuslice {

void Residue::observe(Bytes unexplained, Bytes at_least, Clock::time_point now) {
  // Across a long gap, two readings may well be the remains of two different processes.
  const bool same_rise = passing() > 0 && now - observed_at_ < kSettleTime;
  // A job's new charge can hide what has lasted too, so that is forgotten only once it is surely
  // gone.
  latest_ = std::max({unexplained, std::min(lasting_, bound_), Bytes{0}});
  observed_at_ = now;
  if (!same_rise) risen_at_ = now;
  least_since_rise_ = same_rise ? std::min(least_since_rise_, latest_) : latest_;
  if (now - risen_at_ >= (is_expected() ? kLongestDoubt : kSettleTime)) {
    lasting_ = std::exchange(least_since_rise_, latest_);
    risen_at_ = now;
  }
  lasting_ = std::min(std::max(lasting_, at_least), latest_);
}

Bytes Residue::beyond_slack(Bytes unexplained, Bytes slack, Bytes listed) const {
  return std::max(unexplained - slack, std::min(unexplained, std::max(lasting_, listed)));
}

void Residue::bound(Bytes at_most) {
  bound_ = at_most;
  least_bound_ = std::min(least_bound_, at_most);
}

void Residue::expect_release(Clock::time_point now) {
  expected_until_ = now + kSettleTime;
  doubtful_until_ = now + kLongestDrain;
  least_bound_ = INT64_MAX;
}

Bytes Residue::draining() const {
  const Bytes in_doubt = std::min(least_bound_, bound_ - lasting_);
  return std::max(passing(), observed_at_ < doubtful_until_ ? in_doubt : 0);
}

}  // namespace gpuslice
