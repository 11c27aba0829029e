#pragma once

#include <vector>

#include "base/deadline.h"
#include "base/units.h"

namespace gpuslice {

// The part of a charge that has stood for long enough for the driver to have allocated it.
class SteadyCharge {
 public:
  static constexpr Milliseconds kTimeToAllocate = 250ms;

  // Returns the least that the charge has been since a look at least kTimeToAllocate ago.
  Bytes observe(Bytes charge, Clock::time_point now) {
    rises_.emplace_back(charge, now);
    for (auto& [amount, since] : rises_) amount = std::min(amount, charge);
    while (rises_.size() > 1 && now - rises_[1].second >= kTimeToAllocate)
      rises_.erase(rises_.begin());
    return now - rises_.front().second >= kTimeToAllocate ? rises_.front().first : 0;
  }

 private:
  std::vector<std::pair<Bytes, Clock::time_point>> rises_;  // at least so much, ever since then
};

}  // namespace gpuslice
