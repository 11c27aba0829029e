// One process's part in taking turns on a GPU.
//
// While one job has the turn, only its kernels run, so its events measure its own time and nobody
// else's. All of a job's processes share its turn. A turn is handed on when its kernels have
// drained, and it stays with an idle holder only for as long as nobody else wants it.
// Not thread-safe.
#pragma once

#include <optional>

#include "quota/pace/turn_page.h"
#include "quota/pace/units.h"

namespace gpuslice::quota::pace {

// The process, as far as turns are concerned.
struct Demand {
  std::optional<Precedence> precedence;  // none while the job rests
  bool launch_is_held;
  bool busy;         // launches are running, or are about to
  Nanos idle_since;  // if not
};

class Turn {
 public:
  // A turn is this long, unless credit ends it sooner or no rival has a better claim.
  static constexpr Nanos kQuantum = 20 * kMillisecond;
  // An idle holder keeps a rival waiting this long, since a program that synchronises after every
  // kernel is idle between any two.
  static constexpr Nanos kGrace = 500 * kMicrosecond;

  explicit Turn(TurnPage& page) : page_(page) {}

  // Takes, keeps, gives up or queues for the turn. Call it well within kLease while `is_seated`.
  void update(const Demand& demand, Nanos now);
  // Whether the turn admits a launch that would start after `backlog`. The first that it refuses
  // is the end of the turn.
  bool admits(Precedence precedence, Nanos backlog, Nanos now);
  void note_launch(Nanos now) {
    launched_at_ = now;
    is_used_ = true;
  }
  // The holder's kernel seems to wait for a rank whose GPU a rival has, and the rival's for a rank
  // here. One of the two ends its turn, so that the other has both GPUs.
  void give_way() {
    if (company_.first_rival && company_.first_rival->job < page_.job()) closing_ = true;
  }
  void leave(Nanos now);

  bool is_held() const { return began_.has_value(); }
  bool is_seated() const { return flags_ != 0; }
  Nanos began() const { return began_.value_or(kNever); }
  Nanos launched_at() const { return launched_at_; }
  bool is_wanted_by_rival() const { return company_.first_rival.has_value(); }
  // How many other processes have kernels in flight.
  int crowd() const { return company_.busy_siblings + company_.busy_rivals; }
  // Whether a rival has been seen of late.
  bool is_contested(Nanos now) const;
  // How much work may be queued on a stream. What is queued cannot be taken back, so this is how
  // long a rival may have to wait; too little, and a late wake-up leaves the GPU idle.
  Nanos horizon(Nanos now) const;
  // The job's part of `time` that its events measured. That is all of it, unless a rival's kernels
  // have outlasted their turn; then the GPU is taken to serve each busy process equally.
  Nanos own_part(Nanos time) const;

 private:
  bool must_yield(Precedence precedence, Nanos began, Nanos at) const;
  bool is_finished(const Demand& demand, Nanos now) const;
  bool is_next(Precedence precedence, Nanos now) const;
  void take(bool busy, bool desperate, Nanos now);
  void look(Nanos now);
  void sit(bool busy, Nanos now);

  TurnPage& page_;
  Company company_{};
  std::optional<Nanos> began_;
  bool is_used_ = false;
  bool closing_ = false;
  // Fixed while it waits: rivals that compared a fresh rank with a stale one could both defer.
  std::optional<Precedence> waiting_;
  Nanos waiting_since_ = 0;
  Nanos launched_at_ = 0;
  Nanos looked_at_ = 0;
  Nanos rival_seen_at_ = 0;
  Nanos waker_seen_at_ = 0;
  std::uint16_t flags_ = 0;
};

}  // namespace gpuslice::quota::pace
