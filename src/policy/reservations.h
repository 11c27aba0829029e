// What keeps a queued request from being starved by others that fit more easily.
//
// Each GPU has one reservation, which a blocked request holds until it leaves the queue. Once a
// slice has ended there, the GPU takes only newcomers that would fit beside the holder. So gaps are
// filled once, and the holder waits for no more than the jobs that are there by then.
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

// A reservation, as the next agent needs to know it.
struct KeptRoom {
  GpuUuid gpu;
  Ticket holder = 0;
  std::optional<SliceId> since;

  bool operator==(const KeptRoom&) const = default;
};

class Reservations {
 public:
  void note_departure(const GpuUuid& gpu, SliceId newest);

  // Before a pass: marks on each GPU what must be left for its holder.
  void reserve(std::span<GpuState> gpu_states) const;

  // After a pass, given those that still wait. A higher priority takes a reservation over. Among
  // equals, one that has fallen vacant goes to the user who has gone longest without one. Returns
  // whether room that was being kept has been let go.
  bool assign(std::vector<Waiter> waiters, std::span<const GpuState> gpu_states);

  std::vector<KeptRoom> kept() const;
  void restore(const KeptRoom& room, Waiter holder);

 private:
  struct Hold {
    Waiter holder;
    std::uint64_t turn = 0;             // in which the holder came by it
    std::optional<SliceId> kept_since;  // Later slices must fit beside the holder.
  };

  bool break_deadlocks(std::span<const GpuState> gpu_states);

  std::map<GpuUuid, Hold> holds_;
  std::map<uid_t, std::uint64_t> last_turn_;
  std::uint64_t turns_ = 0;
};

}  // namespace gpuslice
