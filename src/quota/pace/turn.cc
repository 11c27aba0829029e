#include "quota/pace/turn.h"

#include <algorithm>

namespace gpuslice::quota::pace {
namespace {

// With no rival about, an idle holder stays, so that its next launch needs no system call.
constexpr Nanos kLinger = 100 * kMillisecond;
constexpr Nanos kShortestTurn = 2 * kMillisecond;
constexpr Nanos kRivalMemory = 250 * kMillisecond;
constexpr Nanos kHorizonAlone = 50 * kMillisecond;
constexpr Nanos kHorizonContested = 10 * kMillisecond;
constexpr Nanos kHorizonBesideWaker = kMillisecond;
// After this long a process takes the turn whatever the page says.
constexpr Nanos kLongestWait = 5 * kSecond;
// However many rivals claim to be busy, the job pays for this fraction of what it measures.
constexpr int kGreatestDiscount = 4;

}  // namespace

void Turn::update(const Demand& demand, Nanos now) {
  if (!is_seated() && !demand.busy && !(demand.launch_is_held && demand.precedence)) return;
  if (now - looked_at_ >= kLease) began_.reset();  // Stopped or starved: the lease is gone.
  look(now);

  const bool hands_on = is_held() && is_finished(demand, now);
  if (hands_on) began_.reset();

  const bool was_waiting = waiting_.has_value();
  if (is_held() || !demand.launch_is_held || !demand.precedence) {
    waiting_.reset();
  } else {
    if (!waiting_) waiting_since_ = now;
    if (!waiting_ || waiting_->urgency != demand.precedence->urgency) waiting_ = demand.precedence;
    const bool desperate = now - waiting_since_ >= kLongestWait;
    if (desperate || is_next(*demand.precedence, now)) take(demand.busy, desperate, now);
  }
  sit(demand.busy, now);

  if (company_.holding_rival) {
    if (waiting_ && !was_waiting) page_.ring(*company_.holding_rival);
  } else if (!is_held() && (hands_on || was_waiting != waiting_.has_value())) {
    if (company_.first_rival && !company_.sibling_turn_began) page_.ring(company_.first_rival->job);
  }
}

bool Turn::is_finished(const Demand& demand, Nanos now) const {
  if (demand.busy) return false;
  if (closing_ || !demand.precedence) return true;
  if (demand.launch_is_held) return false;
  const Nanos idle = now - std::max(demand.idle_since, launched_at_);
  return idle >= (is_contested(now) ? kGrace : kLinger);
}

bool Turn::is_next(Precedence precedence, Nanos now) const {
  if (company_.holding_rival) return false;
  if (company_.sibling_turn_began)
    return !must_yield(precedence, *company_.sibling_turn_began, now);
  return !company_.first_rival || waiting_ < company_.first_rival;
}

// Write, then read: of two that claim at once, at least one sees the other.
void Turn::take(bool busy, bool desperate, Nanos now) {
  began_ = desperate ? now : company_.sibling_turn_began.value_or(now);
  is_used_ = false;
  closing_ = false;
  launched_at_ = now;
  sit(busy, now);
  look(now);
  if (company_.holding_rival && !desperate) {
    began_.reset();
    page_.ring(*company_.holding_rival);
    return;
  }
  waiting_.reset();
}

bool Turn::admits(Precedence precedence, Nanos backlog, Nanos now) {
  if (!began_ || now - looked_at_ > kLease / 4) return false;
  // The turn's first launch always goes, or two jobs could pass it to and fro unused.
  if (is_used_ && must_yield(precedence, *began_, now + backlog)) closing_ = true;
  return !closing_;
}

bool Turn::must_yield(Precedence precedence, Nanos began, Nanos at) const {
  // Two holders, as after a turn that lapsed: neither would ever see the other wait.
  if (company_.holding_rival) return at - began >= kQuantum;
  const std::optional<Precedence>& rival = company_.first_rival;
  if (!rival || precedence < *rival) return false;
  return at - began >= (rival->urgency < precedence.urgency ? kShortestTurn : kQuantum);
}

void Turn::leave(Nanos now) {
  closing_ = true;
  update({}, now);
}

bool Turn::is_contested(Nanos now) const {
  return rival_seen_at_ != 0 && now - rival_seen_at_ < kRivalMemory;
}

Nanos Turn::horizon(Nanos now) const {
  if (waker_seen_at_ != 0 && now - waker_seen_at_ < kRivalMemory) return kHorizonBesideWaker;
  return is_contested(now) ? kHorizonContested : kHorizonAlone;
}

Nanos Turn::own_part(Nanos time) const {
  const int own = 1 + company_.busy_siblings;
  return std::max(time * own / (own + company_.busy_rivals), time / kGreatestDiscount);
}

void Turn::look(Nanos now) {
  company_ = page_.look(now);
  looked_at_ = now;
  if (company_.rivals != 0) rival_seen_at_ = now;
  if (company_.first_rival && company_.first_rival->urgency == Urgency::kWaking)
    waker_seen_at_ = now;
}

void Turn::sit(bool busy, Nanos now) {
  Seat seat{};
  if (busy) seat.flags |= Seat::kBusy;
  if (began_) {
    seat.flags |= Seat::kHolding;
    seat.turn_began = *began_;
    seat.launched_at = launched_at_;
  } else if (waiting_) {
    seat.flags |= Seat::kWaiting;
    seat.urgency = waiting_->urgency;
    seat.owed_since = waiting_->owed_since;
  }
  flags_ = seat.flags;
  page_.sit(seat, now);
}

}  // namespace gpuslice::quota::pace
