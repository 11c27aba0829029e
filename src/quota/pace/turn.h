// One process's part in taking turns on a GPU.
//
// While one job has the turn, no other job's heavy work runs, so its events measure its own time
// and that of visitors, who say what they used. All of a job's processes share its turn. A turn is
// handed on when its kernels have drained. Not thread-safe.
#pragma once

#include "quota/pace/turn_page.h"

namespace gpuslice::quota::pace {

// The process, as far as turns are concerned.
struct Demand {
  std::optional<Precedence> precedence;  // none unless it wants the turn, or to keep it
  bool is_present;                       // it has launched of late
  bool is_light;
  bool is_busy;        // heavy work is running, or is about to
  Nanos expected_end;  // of that work
  Nanos visited;       // the price of all that it has launched as a visitor
};

class Turn {
 public:
  // A turn is this long, unless credit ends it sooner or no rival has a better claim.
  static constexpr Nanos kQuantum = 20 * kMillisecond;

  explicit Turn(TurnPage& page) : page_(page) {}

  // Takes, keeps, gives up or queues for the turn. Call it well within kLease while `is_seated`.
  // Returns what other jobs' visits have cost since the last call.
  Nanos update(const Demand& demand, Nanos now) {
    if (now - looked_at_ >= kLease) began_.reset();  // Stopped or starved: the lease is gone.
    const Nanos visits = look(now);
    // A borrower of a higher priority should wait no longer for this one's queue than a waker does.
    if (demand.precedence && company_.first_rival &&
        company_.first_rival->borrows_before(*demand.precedence)) {
      waker_seen_at_ = now;
    }
    const bool hands_on = is_held() && !demand.is_busy && (closing_ || !demand.precedence);
    if (hands_on) began_.reset();

    const bool was_waiting = waiting_.has_value();
    if (is_held() || !demand.precedence) {
      waiting_.reset();
    } else {
      if (!waiting_) waiting_since_ = now;
      if (!waiting_ || waiting_->urgency != demand.precedence->urgency)
        waiting_ = demand.precedence;
      const bool desperate = now - waiting_since_ >= kLongestWait;
      if (desperate || is_next(*demand.precedence, now)) take(demand, desperate, now);
    }
    sit(demand, now);

    if (company_.holding_rival) {
      if (waiting_ && !was_waiting) page_.ring(*company_.holding_rival);
    } else if (!is_held() && (hands_on || was_waiting != waiting_.has_value())) {
      if (company_.first_rival && !company_.sibling_turn_began)
        page_.ring(company_.first_rival->job);
    }
    return visits;
  }

  // Whether the turn admits a launch that would start `at`. The first that it refuses ends the
  // turn. Its first launch always goes, or two jobs could pass it to and fro unused.
  bool admits(Precedence precedence, Nanos at) {
    if (began_ && std::exchange(is_used_, true) && must_yield(precedence, *began_, at))
      closing_ = true;
    return began_ && !closing_;
  }

  // Whether the holder only borrows, and must hand the turn to this process for its priority.
  bool is_owed_to(Precedence precedence) const {
    return company_.holding_rival && precedence.borrows_before(company_.holder) &&
           (!company_.first_rival || precedence < *company_.first_rival);
  }

  bool is_held() const { return began_.has_value(); }
  bool is_sought() const { return began_ || waiting_; }
  bool is_seated() const { return is_seated_; }
  // Whether the neighbours know of this process, and it of them.
  bool is_current(Nanos now) const { return is_seated_ && now - looked_at_ <= kLease / 4; }

  // These are as of the last update.
  const Company& company() const { return company_; }
  bool is_contested() const { return looked_at_ - rival_seen_at_ < kRivalMemory; }
  // An elder would pay for visits to its turns.
  bool bars_visits() const { return looked_at_ - elder_seen_at_ < kRivalMemory; }
  // How many other processes may be on the GPU at the same time as this one.
  int crowd() const {
    const bool is_visit = !is_held() || looked_at_ - visitor_seen_at_ < kQuantum;
    return company_.siblings +
           std::max(company_.busy_rivals, is_visit && company_.rivals != 0 ? 1 : 0);
  }
  // How much work may be queued on a stream. That cannot be taken back, so it is how long a rival
  // may have to wait; too little, and a late wake-up leaves the GPU idle.
  Nanos horizon() const {
    if (looked_at_ - waker_seen_at_ < kRivalMemory) return 550 * kMicrosecond;
    return (is_contested() ? 10 : 50) * kMillisecond;
  }

 private:
  static constexpr Nanos kShortestTurn = 2 * kMillisecond;
  static constexpr Nanos kRivalMemory = 250 * kMillisecond;
  // After this long a process takes the turn whatever the page says.
  static constexpr Nanos kLongestWait = 5 * kSecond;

  bool is_next(Precedence precedence, Nanos now) const {
    if (company_.holding_rival) return false;
    if (const auto began = company_.sibling_turn_began) return !must_yield(precedence, *began, now);
    return !company_.first_rival || waiting_ < company_.first_rival;
  }

  bool must_yield(Precedence precedence, Nanos began, Nanos at) const {
    // Two holders, as after a turn that lapsed: neither would ever see the other wait.
    if (company_.holding_rival) return at - began >= kQuantum;
    const std::optional<Precedence>& rival = company_.first_rival;
    if (!rival || precedence < *rival) return false;
    return at - began >= (rival->outranks(precedence) ? kShortestTurn : kQuantum);
  }

  // Write, then read: of two that claim at once, at least one sees the other.
  void take(const Demand& demand, bool desperate, Nanos now) {
    began_ = desperate ? now : company_.sibling_turn_began.value_or(now);
    is_used_ = closing_ = false;
    sit(demand, now);
    look(now);
    if (!company_.holding_rival || desperate) return waiting_.reset();
    began_.reset();
    page_.ring(*company_.holding_rival);
  }

  Nanos look(Nanos now) {
    company_ = page_.look(now);
    looked_at_ = now;
    if (company_.rivals != 0) rival_seen_at_ = now;
    if (company_.has_elder) elder_seen_at_ = now;
    if (company_.first_rival && company_.first_rival->urgency == Urgency::kWaking)
      waker_seen_at_ = now;
    if (company_.visits != 0 || waker_seen_at_ == now) visitor_seen_at_ = now;
    return company_.visits;
  }

  void sit(const Demand& demand, Nanos now) {
    Seat seat{.turn_began = began_.value_or(demand.visited)};
    if (demand.is_busy) seat.flags |= Seat::kBusy;
    if (began_) {
      seat.flags |= Seat::kHolding | (demand.is_light ? Seat::kLight : 0);
      seat.expected_end = std::max(*began_, demand.expected_end);
      if (demand.precedence && demand.precedence->urgency == Urgency::kBorrowing) {
        seat.urgency = Urgency::kBorrowing;
        seat.owed_since = demand.precedence->age();
      }
    } else if (waiting_) {
      seat.flags |= Seat::kWaiting;
      seat.urgency = waiting_->urgency;
      seat.owed_since = waiting_->owed_since;
    }
    is_seated_ = seat.flags != 0 || demand.is_present;
    if (is_seated_) seat.flags |= Seat::kKnowsVisits;
    page_.sit(seat, now);
  }

  TurnPage& page_;
  Company company_{};
  std::optional<Nanos> began_;
  bool is_used_ = false;
  bool closing_ = false;
  bool is_seated_ = false;
  // Fixed while it waits: rivals that compared a fresh rank with a stale one could both defer.
  std::optional<Precedence> waiting_;
  Nanos waiting_since_ = 0;
  Nanos looked_at_ = 0;
  Nanos rival_seen_at_ = 0, waker_seen_at_ = 0, elder_seen_at_ = 0, visitor_seen_at_ = 0;
};

}  // namespace gpuslice::quota::pace
