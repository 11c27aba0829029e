// Keeps kernels that wait for each other, as NCCL's do, from deadlocking on a launch that is held.
//
// A kernel that runs far beyond its least time is *overdue*, and earns *passes*: held launches of
// the same job go, whatever the credit and the turn, until it ends. They are charged like any
// other. A long kernel looks just like one that waits, so the timeout grows with the job's debt.
// That ends the passes for a long kernel, but one that waits grows overdue faster than its debt.
#pragma once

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
  //
  // What was queued behind an overdue kernel is likely to wait for the same rank. So the stall
  // lasts until all of that has finished, and a kernel is reported as soon as it is overdue at all.
  void report(int siblings, Nanos polled_at) {
    if (!meter_.has_stalled()) stalled_since_.reset();
    const Nanos overdue = meter_.overdue();
    if (overdue > kStall) {
      meter_.mark_stalled();
      if (!stalled_since_) stalled_since_ = polled_at - overdue;
    }
    if (overdue <= 0 || !stalled_since_) return;
    // Kernels that wait for each other end at nearly the same moment, or in turn if on one GPU.
    const Nanos skew = 100 * kMicrosecond + siblings * (kHardwareSlice + meter_.usual());
    board_.overdue.store(polled_at - *stalled_since_, kRelaxed);
    board_.outlasted.store(polled_at - skew, kRelaxed);
    board_.reported_at.store(reported_at_ = polled_at, std::memory_order_release);
  }
  bool is_stalled() const { return stalled_since_.has_value(); }
  bool is_any_reported(Nanos now) const { return is_within(board_.reported_at, kNoteLife, now); }

  // Whether a held launch gets a pass. If so, it must go.
  bool grant_pass(const Lane& lane, const Price& price, Nanos debt, bool is_resting, Nanos now) {
    const Nanos timeout = std::max<Nanos>(0, debt - (board_.has_ranks(now) ? kOverdraft : 0)) / 2;
    // The stream may be stuck on something that this thread does after its launches. In case it is
    // only slow, those passes come more slowly than their kernels could run.
    const Nanos spacing = price.key == lane.slowest ? std::min(lane.overdue / 2, kSecond)
                                                    : std::min(lane.overdue / 64, kNoteLife);
    const bool is_stuck = lane.overdue > kStallOfOwnLane + timeout &&
                          now - passed_at_ >= std::max(spacing, 4 * price.mean);
    if (!is_stuck && !is_awaited(lane, timeout, is_resting, now)) return false;
    passed_at_ = now;
    passed_waiter_ = price.waits_for != 0 || price.runs == 0;
    return true;
  }

  // Ranks rest on all their GPUs together. One that woke first would spin until the other did,
  // would rest longer for that, and would leave the other to spin longer still.
  Nanos rest_left(Nanos own_rest, bool launch_is_held, Nanos now) {
    if (!board_.has_ranks(now)) return own_rest;
    Nanos ends = board_.rest_ends.load(kRelaxed);
    if (!is_within(ends, kNoteLife, now)) ends = now;
    if (own_rest != 0 && launch_is_held && now + own_rest > ends) {
      ends = now + std::min(own_rest, kNoteLife / 2);  // No further: a refund may yet shorten it.
      board_.rest_ends.store(ends, kRelaxed);
    }
    return std::max(own_rest, ends - now);
  }

  // One pass is likely to be followed by another, and a stall by a stall the other way round.
  Nanos longest_sleep(Nanos now) const {
    if (!board_.has_ranks(now) || !is_within(board_.kept_out_at, kNoteLife, now))
      return is_stalled() ? kHorizonOfRanks : kNever;
    const Nanos stirred = std::max(board_.released_at.load(kRelaxed), meter_.drains_at());
    return std::clamp<Nanos>((now - stirred) / 2, 0, kHorizonOfRanks);
  }

 private:
  // How overdue a kernel must be to earn passes: for other processes and GPUs, for other streams
  // beside it, and for its own stream.
  static constexpr Nanos kStall = 500 * kMicrosecond;
  static constexpr Nanos kStallOfOwnProcess = 50 * kMillisecond;
  static constexpr Nanos kStallOfOwnLane = 250 * kMillisecond;
  // The debt that ranks may run up in drawing level, before it makes them wait for passes.
  static constexpr Nanos kOverdraft = 100 * kMillisecond;
  // How long the board's notes are believed, since their writers may have died.
  static constexpr Nanos kNoteLife = 50 * kMillisecond;
  static constexpr Nanos kSlowestReport = 10 * kMillisecond;

  // A rank that goes further than the overdue kernel needs will in turn be left to spin. So in a
  // rest, passes stop at a kernel that has been seen to wait, until the other has outlasted it.
  bool is_awaited(const Lane& lane, Nanos timeout, bool is_resting, Nanos now) {
    const Nanos reported_at = board_.reported_at.load(std::memory_order_acquire);
    if (!is_within(reported_at, kSlowestReport, now)) return false;
    if (board_.overdue <= timeout + (is_stalled() ? kStallOfOwnProcess : 0)) return false;
    if (!is_stalled() && reported_at == reported_at_) return false;  // Its own, and over.
    const Nanos ends = std::max(passed_at_, is_stalled() ? lane.free_at : meter_.drains_at());
    const bool is_careful = is_stalled() || (is_resting && passed_waiter_);
    if (ends >= (is_careful ? board_.outlasted.load() : reported_at + 2 * kHorizonOfRanks))
      return false;
    board_.ranks_seen_at = board_.released_at = now;
    return true;
  }

  StallBoard& board_;
  Meter& meter_;
  std::optional<Nanos> stalled_since_;
  Nanos reported_at_ = 0;
  Nanos passed_at_ = 0;
  bool passed_waiter_ = false;
};

}  // namespace gpuslice::quota::pace
