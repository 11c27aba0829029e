#include "quota/pace/stalls.h"

#include <algorithm>

namespace gpuslice::quota::pace {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// How overdue a kernel must be to earn passes: for other processes and GPUs, for other streams
// beside it, for its own stream, and for more of itself on its own stream.
constexpr Nanos kStall = 500 * kMicrosecond;
constexpr Nanos kStallOfOwnProcess = 50 * kMillisecond;
constexpr Nanos kStallOfOwnLane = 250 * kMillisecond;
constexpr Nanos kStallOfSameKernel = kSecond;
// The debt that ranks may run up in drawing level, before it makes them wait for passes.
constexpr Nanos kOverdraft = 100 * kMillisecond;
// Kernels that wait for each other do not end at quite the same moment.
constexpr Nanos kFinishSkew = 100 * kMicrosecond;

// How long the board's notes are believed, since their writers may have died.
constexpr Nanos kNoteLife = 50 * kMillisecond;
constexpr Nanos kSlowestReport = 10 * kMillisecond;
constexpr Nanos kBetweenPasses = 5 * kMillisecond;

}  // namespace

// What was queued behind an overdue kernel is likely to wait for the same rank. So the stall lasts
// until all of that has finished, and a kernel is reported as soon as it is overdue at all.
void Stalls::report(int siblings, Nanos polled_at) {
  if (!meter_.has_stalled()) stalled_since_.reset();
  const std::optional<Nanos> overdue = meter_.overdue();
  if (!overdue || *overdue <= 0) return;
  if (*overdue > kStall) {
    meter_.mark_stalled();
    if (!stalled_since_) stalled_since_ = polled_at - *overdue;
  }
  if (!stalled_since_) return;
  board_.overdue.store(polled_at - *stalled_since_, kRelaxed);
  // Ranks on one GPU end one after the other.
  const Nanos skew = kFinishSkew + siblings * (kHardwareSlice + meter_.usual_time_of_slowest());
  board_.outlasted.store(polled_at - skew, kRelaxed);
  board_.reported_at.store(reported_at_ = polled_at, kRelaxed);
}

bool Stalls::is_any_reported(Nanos now) const {
  return is_within(board_.reported_at.load(kRelaxed), kNoteLife, now);
}

bool Stalls::grant_pass(const Lane& lane, const Price& price, Nanos debt, bool is_resting,
                        Nanos now) {
  const Nanos patience = std::max<Nanos>(0, debt - (has_ranks(now) ? kOverdraft : 0)) / 2;
  if (now - std::max(passed_at_, meter_.drains_at()) > kBetweenPasses) passed_work_ = 0;
  // The stream may be stuck on something that this thread does after its launches. In case it is
  // only slow, those passes come more slowly than their kernels could run.
  const bool same = price.key == lane.slowest;
  const Nanos spacing =
      same ? std::min(lane.overdue / 4, kSecond) : std::min(lane.overdue / 64, kNoteLife);
  const bool is_stuck = lane.overdue > (same ? kStallOfSameKernel : kStallOfOwnLane) + patience &&
                        now - passed_at_ >= std::max(spacing, 4 * price.mean);
  const Nanos ahead =
      is_resting ? std::clamp<Nanos>(passed_work_ / 3 - price.expected(), 0, kHorizonOfRanks)
                 : kHorizonOfRanks;
  if (!is_stuck && !other_lane_needs_pass(lane, patience, ahead, now)) return false;
  passed_at_ = now;
  passed_work_ += price.expected();
  return true;
}

// A rank that goes further than the kernel needs will in turn be left to spin. So passes start one
// at a time, each when the kernel has outlasted the one before, and may run ahead of that by only
// a part of what has been passed. Each reversal is then shorter than the last.
bool Stalls::other_lane_needs_pass(const Lane& lane, Nanos patience, Nanos ahead, Nanos now) {
  const Nanos threshold = is_stalled() ? kStallOfOwnProcess : 0;
  if (!is_within(board_.reported_at.load(kRelaxed), kSlowestReport, now) ||
      board_.overdue.load(kRelaxed) <= threshold + patience)
    return false;
  if (!is_stalled() && board_.reported_at.load(kRelaxed) == reported_at_) return false;
  const Nanos ends = std::max(passed_at_, is_stalled() ? lane.free_at : meter_.drains_at());
  if (board_.outlasted.load(kRelaxed) <= ends - (is_stalled() ? 0 : ahead)) return false;
  board_.ranks_seen_at.store(now, kRelaxed);
  board_.released_at.store(now, kRelaxed);
  return true;
}

// A rank that woke first would spin until the other did, would rest longer for that, and would
// leave the other to spin longer still.
Nanos Stalls::rest_left(Nanos own_rest, bool launch_is_held, Nanos now) {
  if (!has_ranks(now)) return own_rest;
  Nanos ends = board_.rest_ends.load(kRelaxed);
  if (!is_within(ends, kNoteLife, now)) ends = now;
  if (own_rest != 0 && launch_is_held && now + own_rest > ends) {
    ends = now + std::min(own_rest, kNoteLife / 2);  // No further: a refund may yet shorten it.
    board_.rest_ends.store(ends, kRelaxed);
  }
  return std::max(own_rest, ends - now);
}

// One pass is likely to be followed by another, and a stall by a stall the other way round.
Nanos Stalls::longest_sleep(Nanos now) const {
  if (!has_ranks(now) || !is_within(board_.kept_out_at.load(kRelaxed), kNoteLife, now)) {
    return is_stalled() ? 2 * kMillisecond : kNever;
  }
  const Nanos stirred =
      std::max(board_.released_at.load(kRelaxed), std::min(meter_.drains_at(), now));
  return std::clamp<Nanos>(now - stirred, 0, 4 * kMillisecond) / 2;
}

}  // namespace gpuslice::quota::pace
