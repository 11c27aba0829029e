// Keeps kernels that wait for each other, as NCCL's do, from deadlocking on a launch that is held.
//
// A kernel that runs far beyond its least time is *overdue*, and earns *passes*: held launches of
// the same job go, whatever the credit and the turn, until it ends. They are charged like any
// other. A long kernel looks just like one that waits, so patience grows with the job's debt. That
// ends the passes for a long kernel, while one that does wait grows overdue faster than its debt
// grows.
#pragma once

#include <optional>

#include "quota/pace/account.h"
#include "quota/pace/meter.h"

namespace gpuslice::quota::pace {

// How much ranks may queue. What one has queued beyond another when they stop needs passes.
inline constexpr Nanos kHorizonOfRanks = 2 * kMillisecond;

// One process's side of this, on one GPU. Not thread-safe.
class Stalls {
 public:
  Stalls(StallBoard& board, Meter& meter) : board_(board), meter_(meter) {}

  // Call after a poll that began at `polled_at`. `siblings` other processes of the job use this
  // GPU.
  void report(int siblings, Nanos polled_at);
  bool is_stalled() const { return stalled_since_.has_value(); }
  bool is_any_reported(Nanos now) const;

  // Whether a held launch gets a pass. If so, it must go.
  bool grant_pass(const Lane& lane, const Price& price, Nanos debt, bool is_resting, Nanos now);
  // A launch is waiting for credit or a turn.
  void note_kept_out(Nanos now) { board_.kept_out_at.store(now, std::memory_order_relaxed); }

  bool has_ranks(Nanos now) const { return board_.has_ranks(now); }
  // A job with ranks rests on all its GPUs together.
  Nanos rest_left(Nanos own_rest, bool launch_is_held, Nanos now);
  // How long this process may leave its samples and the board unwatched.
  Nanos longest_sleep(Nanos now) const;

 private:
  bool other_lane_needs_pass(const Lane& lane, Nanos patience, Nanos ahead, Nanos now);

  StallBoard& board_;
  Meter& meter_;
  std::optional<Nanos> stalled_since_;
  Nanos reported_at_ = 0;
  Nanos passed_at_ = 0;
  Nanos passed_work_ = 0;  // in this run of passes
};

}  // namespace gpuslice::quota::pace
