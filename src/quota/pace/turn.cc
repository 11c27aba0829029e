#include "quota/pace/turn.h"

#include <algorithm>
#include <utility>

namespace gpuslice::quota::pace {
namespace {

constexpr Nanos kShortestTurn = 2 * kMillisecond;
constexpr Nanos kHorizonAlone = 50 * kMillisecond;
constexpr Nanos kHorizonContested = 10 * kMillisecond;
constexpr Nanos kHorizonBesideWaker = 500 * kMicrosecond;
// After this long a process takes the turn whatever the page says.
constexpr Nanos kLongestWait = 5 * kSecond;

}  // namespace

Nanos Turn::update(const Demand& demand, Nanos now) {
  if (now - looked_at_ >= kLease) began_.reset();  // Stopped or starved: the lease is gone.
  look(now);

  const bool wants = demand.wants_turn && demand.precedence;
  const bool hands_on = is_held() && !demand.busy && (closing_ || !wants);
  if (hands_on) began_.reset();

  const bool was_waiting = waiting_.has_value();
  if (is_held() || !wants) {
    waiting_.reset();
  } else {
    if (!waiting_) waiting_since_ = now;
    if (!waiting_ || waiting_->urgency != demand.precedence->urgency) waiting_ = demand.precedence;
    const bool desperate = now - waiting_since_ >= kLongestWait;
    if (desperate || is_next(*demand.precedence, now)) take(demand, desperate, now);
  }
  sit(demand, now);

  if (company_.holding_rival) {
    if (waiting_ && !was_waiting) page_.ring(*company_.holding_rival);
  } else if (!is_held() && (hands_on || was_waiting != waiting_.has_value())) {
    if (company_.first_rival && !company_.sibling_turn_began) page_.ring(company_.first_rival->job);
  }
  return std::exchange(visits_, 0);
}

bool Turn::is_next(Precedence precedence, Nanos now) const {
  if (company_.holding_rival) return false;
  if (company_.sibling_turn_began)
    return !must_yield(precedence, *company_.sibling_turn_began, now);
  return !company_.first_rival || waiting_ < company_.first_rival;
}

// Write, then read: of two that claim at once, at least one sees the other.
void Turn::take(const Demand& demand, bool desperate, Nanos now) {
  began_ = desperate ? now : company_.sibling_turn_began.value_or(now);
  is_used_ = false;
  closing_ = false;
  sit(demand, now);
  look(now);
  if (company_.holding_rival && !desperate) {
    began_.reset();
    page_.ring(*company_.holding_rival);
    return;
  }
  waiting_.reset();
}

bool Turn::admits(Precedence precedence, Nanos backlog, Nanos now) {
  if (!began_) return false;
  // The turn's first launch always goes, or two jobs could pass it to and fro unused.
  if (std::exchange(is_used_, true) && must_yield(precedence, *began_, now + backlog)) {
    closing_ = true;
  }
  return !closing_;
}

bool Turn::must_yield(Precedence precedence, Nanos began, Nanos at) const {
  // Two holders, as after a turn that lapsed: neither would ever see the other wait.
  if (company_.holding_rival) return at - began >= kQuantum;
  const std::optional<Precedence>& rival = company_.first_rival;
  if (!rival || precedence < *rival) return false;
  return at - began >= (rival->urgency < precedence.urgency ? kShortestTurn : kQuantum);
}

Nanos Turn::horizon(Nanos now) const {
  if (is_within(waker_seen_at_, kRivalMemory, now)) return kHorizonBesideWaker;
  return is_contested(now) ? kHorizonContested : kHorizonAlone;
}

void Turn::look(Nanos now) {
  company_ = page_.look(now);
  looked_at_ = now;
  visits_ += company_.visits;
  if (company_.rivals != 0) rival_seen_at_ = now;
  if (company_.visits != 0) visitor_seen_at_ = now;
  if (company_.has_elder) elder_seen_at_ = now;
  if (company_.first_rival && company_.first_rival->urgency == Urgency::kWaking)
    waker_seen_at_ = visitor_seen_at_ = now;
}

void Turn::sit(const Demand& demand, Nanos now) {
  Seat seat{};
  if (demand.busy) seat.flags |= Seat::kBusy;
  if (began_) {
    seat.flags |= Seat::kHolding;
    seat.turn_began = *began_;
    seat.expected_end = std::max(*began_, demand.expected_end);
  } else {
    seat.turn_began = demand.visited;
  }
  if (waiting_ && !began_) {
    seat.flags |= Seat::kWaiting;
    seat.urgency = waiting_->urgency;
    seat.owed_since = waiting_->owed_since;
  }
  is_seated_ = seat.flags != 0 || demand.is_present;
  if (is_seated_) seat.flags |= Seat::kKnowsVisits;
  page_.sit(seat, now);
}

}  // namespace gpuslice::quota::pace
