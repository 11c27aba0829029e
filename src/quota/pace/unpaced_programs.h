// Corrects for programs that use the GPU but take no turns. They stretch the job's events, and only
// NVML can say by how much. Its samples are coarse and loosely specified, so they count only while
// such a program is among them, and never for more than it could explain.
#pragma once

#include "quota/pace/units.h"

namespace gpuslice::quota::pace {

// Fractions of the GPU's recent time, by NVML.
struct Usage {
  double own;  // of all the job's processes
  double unpaced;
  int unpaced_count;
};

class UnpacedPrograms {
 public:
  // `measured` is the job's running total of time between events.
  void observe(const Usage& usage, std::uint64_t measured, Nanos now) {
    const Nanos period = now - observed_at_;
    const double busy = static_cast<double>(measured - measured_) / static_cast<double>(period);
    observed_at_ = now;
    measured_ = measured;
    if (usage.unpaced_count == 0 || period <= 0 || period > kShelfLife) {
      own_ = unpaced_ = busy_ = 0;
      factor_ = 1;
      return;
    }
    own_ = own_ * kMemory + usage.own;
    unpaced_ = unpaced_ * kMemory + usage.unpaced;
    busy_ = busy_ * kMemory + busy;
    if (busy_ <= 0) return;
    const double equal_turns = 1.0 / (1 + usage.unpaced_count);
    factor_ = std::min(1.0, std::max({own_ / busy_, 1 - unpaced_ / busy_, equal_turns}));
  }

  bool are_present(Nanos now) const { return factor_ < 1 && now - observed_at_ < kShelfLife; }

  Nanos own_part(Nanos time, Nanos now) const {
    return are_present(now) ? static_cast<Nanos>(static_cast<double>(time) * factor_) : time;
  }

 private:
  static constexpr Nanos kShelfLife = 2 * kSecond;
  static constexpr double kMemory = 0.9;

  Nanos observed_at_ = 0;
  std::uint64_t measured_ = 0;
  double own_ = 0, unpaced_ = 0, busy_ = 0;
  double factor_ = 1;
};

}  // namespace gpuslice::quota::pace
