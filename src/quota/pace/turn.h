// One process's part in taking turns on a GPU.
//
// While one job has the turn, no other job's heavy work runs, so its events measure its own time
// and that of visitors, who say what they used. All of a job's processes share its turn. A turn is
// handed on when its kernels have drained. Not thread-safe.
#pragma once

#include <optional>

#include "quota/pace/turn_page.h"
#include "quota/pace/units.h"

namespace gpuslice::quota::pace {

// The process, as far as turns are concerned.
struct Demand {
  std::optional<Precedence> precedence;  // none while the job rests
  bool wants_turn;
  bool busy;           // heavy work is running, or is about to
  bool is_present;     // it has launched of late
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
  Nanos update(const Demand& demand, Nanos now);
  // Whether the turn admits a launch that would start after `backlog`. The first that it refuses
  // is the end of the turn.
  bool admits(Precedence precedence, Nanos backlog, Nanos now);
  // The holder's kernel seems to wait for a rank whose GPU a rival has, and the rival's for a rank
  // here. One of the two ends its turn, so that the other has both GPUs.
  void give_way() {
    if (company_.first_rival && company_.first_rival->job < page_.job()) closing_ = true;
  }

  bool is_held() const { return began_.has_value(); }
  bool is_sought() const { return began_ || waiting_; }
  bool is_seated() const { return is_seated_; }
  // Whether the neighbours know of this process, and it of them.
  bool is_current(Nanos now) const { return is_seated_ && now - looked_at_ <= kLease / 4; }
  const Company& company() const { return company_; }
  // How many other processes may be on the GPU at the same time as this one.
  int crowd(Nanos now) const {
    const bool has_visitor = is_within(visitor_seen_at_, kQuantum, now) || !is_held();
    return company_.siblings +
           std::max(company_.busy_rivals, has_visitor && company_.rivals != 0 ? 1 : 0);
  }
  // Whether a rival has been seen of late; and one that would pay for a visit to its turn.
  bool is_contested(Nanos now) const { return is_within(rival_seen_at_, kRivalMemory, now); }
  bool bars_visits(Nanos now) const { return is_within(elder_seen_at_, kRivalMemory, now); }
  // How much work may be queued on a stream, for the neighbours' sake.
  Nanos horizon(Nanos now) const;

 private:
  static constexpr Nanos kRivalMemory = 250 * kMillisecond;

  bool must_yield(Precedence precedence, Nanos began, Nanos at) const;
  bool is_next(Precedence precedence, Nanos now) const;
  void take(const Demand& demand, bool desperate, Nanos now);
  void look(Nanos now);
  void sit(const Demand& demand, Nanos now);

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
  Nanos rival_seen_at_ = 0;
  Nanos waker_seen_at_ = 0;
  Nanos elder_seen_at_ = 0;
  Nanos visitor_seen_at_ = 0;
  Nanos visits_ = 0;
};

}  // namespace gpuslice::quota::pace
