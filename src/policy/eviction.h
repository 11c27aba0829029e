// Which jobs to suspend, so that a request which has no room may have some.
#pragma once

#include "policy/placement.h"

namespace gpuslice {

// A job that wakes on demand waits this long for another to fall idle, before it takes a turn from
// one that is busy.
inline constexpr Milliseconds kWaitForTurn = 10s;

// How long such a job stays before it must give another a turn. Exchanging two is reported to take
// about half a second for each GiB, so the GPU spends most of its time at work.
constexpr Milliseconds turn_length(Bytes memory) { return 10s + 2000ms * memory / kGiB; }

struct Victim {
  SliceId id = 0;
  bool is_idle = false;  // and would be spared if it were not
};

struct Eviction {
  Plan plan;                    // once they have gone
  std::vector<Victim> victims;  // none if those that are leaving already will do
};

// Nothing unless the demand then fits. Idle jobs go first, the longest idle before the rest. Of
// busy ones it takes the fewest, and of those the lowest priorities. No victim could be spared.
std::optional<Eviction> make_way(const Demand& demand, std::span<const GpuState> gpu_states,
                                 const Policy& policy);

}  // namespace gpuslice
