// What keeps a queued request from being starved by others that fit more easily.
//
// Each GPU has one claim, which a blocked request holds until it leaves the queue. Once a slice has
// ended there, the GPU takes only newcomers that would fit beside the holder. So gaps are filled
// once, and the holder waits for no more than the jobs that are there by then.
#pragma once

#include <map>
#include <span>

#include "policy/gpu_state.h"

namespace gpuslice {

struct Waiter {
  std::string name;
  Demand demand;
  Policy policy;
};

class Reservations {
 public:
  void note_departure(const GpuUuid& gpu, SliceId newest);

  // Before a pass: marks in each room what must be left for its holder.
  void reserve(std::span<GpuState> gpu_states) const;

  // After a pass, given those that still wait. A claim that has fallen vacant goes to the user who
  // has gone longest without one. Returns whether room that was being kept has been let go.
  bool assign(std::vector<Waiter> waiters, std::span<const GpuState> gpu_states);

 private:
  struct Hold {
    Waiter holder;
    std::optional<SliceId> kept_since;  // Later slices must fit beside the holder.
  };

  std::map<GpuUuid, Hold> holds_;
  std::map<uid_t, std::uint64_t> last_turn_;
  std::uint64_t turns_ = 0;
};

}  // namespace gpuslice
