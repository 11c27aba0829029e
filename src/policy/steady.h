#pragma once

#include <utility>
#include <vector>

#include "base/deadline.h"
#include "base/units.h"

namespace gpuslice {

// The part of a charge that has stood for long enough for the driver to have allocated it.
class SteadyCharge {
 public:
  static constexpr Milliseconds kTimeToAllocate = 250ms;

  // Returns the least that the charge has been since a look at least kTimeToAllocate ago.
  // `turnover` counts all that was ever charged, and so shows a dip between two looks.
  Bytes observe(Bytes charge, Clock::time_point now, std::uint64_t turnover = 0) {
    const std::uint64_t added = turnover - std::exchange(turnover_, turnover);
    const Bytes least = charge - static_cast<Bytes>(std::min<std::uint64_t>(added, charge));
    for (auto& [amount, since] : rises_) amount = std::min(amount, least);
    rises_.emplace_back(charge, now);
    while (rises_.size() > 1 && now - rises_[1].second >= kTimeToAllocate)
      rises_.erase(rises_.begin());
    return now - rises_.front().second >= kTimeToAllocate ? rises_.front().first : 0;
  }

 private:
  std::uint64_t turnover_ = 0;
  std::vector<std::pair<Bytes, Clock::time_point>> rises_;  // at least so much, ever since then
};

}  // namespace gpuslice
