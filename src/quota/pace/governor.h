// Decides when one process may launch on one GPU.
//
// A launch needs credit, unless the job may borrow. A *light* process, whose kernels are short and
// whose queue stays short, needs nothing more: it *visits* during other jobs' turns. A *heavy* one
// needs the turn, and may queue only so far ahead. stalls.h has the exception.
//
// The governor never sleeps, and knows the world only through Instruments and a PageStore, so tests
// run it on a virtual clock. Not thread-safe.
#pragma once

#include "quota/pace/cashier.h"
#include "quota/pace/stalls.h"

namespace gpuslice::quota::pace {

struct Request {
  Stream stream;
  KernelKey kernel;  // 0 if nothing is launched: the program is about to time its next launches
};

// Leave to launch. If there is a sample, record its events around the launch and call `launched`.
struct Permit {
  Sample* sample;
};

class Governor {
 public:
  // `seed` must differ between processes.
  Governor(Instruments& instruments, PageStore& store, Books books, std::uint64_t seed);

  void set_share(Share share) {
    share_ = {std::min(share.compute, ledger::kWholeCompute), share.burst,
              std::clamp(share.priority, -1, 1)};
  }

  // The quick way in: no system call and no query. After a refusal the launch is held: call `retry`
  // until that succeeds. It sets `retry_at`, and a ring of the bell is reason to come back sooner.
  std::optional<Permit> admit(const Request& request);
  std::optional<Permit> retry(const Request& request, Nanos& retry_at);
  void launched(Sample& sample, Outcome outcome) { meter_.close(sample, outcome); }
  // The program is about to record an event that has a time. True if that seems to be the first of
  // a pair; the caller then asks leave with no kernel, so that any wait comes before the event.
  bool begins_timing() { return launched_at_ < end_timing(); }
  Nanos end_timing() {
    timing_left_ = 0;
    return std::exchange(timing_began_, kNever);
  }

  // Measures, and keeps or hands on the turn.
  void tick();
  // When to tick again, or kNever for "after the next launch that is held".
  Nanos next_tick() const;

  // Whether NVML's view would help: the job is being held back, and no rival explains why.
  bool suspects_unpaced(Nanos now) const {
    return share_.is_fraction() && !turn_.is_contested() &&
           (cashier_.unpaced.are_present(now) || now - kept_out_at_ < kSecond);
  }
  void observe(const Usage& usage, Nanos now) {
    cashier_.unpaced.observe(usage, books_.account.measured_ns, now);
  }

  // As TurnPage's and Meter's.
  bool announce();
  const TurnPage& page() const { return page_; }
  void forget(std::optional<ContextHandle> context) {
    tick();
    meter_.forget(context);
  }
  // For a process that is ending.
  void leave() {
    tick();
    turn_.update({}, instruments_.now());
  }

 private:
  // One look at a request.
  struct Attempt {
    Nanos now;
    std::optional<Precedence> place;
    Lane& lane;
    Price price;  // its key is 0 if nothing is launched
  };

  Attempt attempt(const Request& request, Nanos now);
  std::optional<Permit> decide(const Attempt& attempt);
  Permit permit(const Attempt& attempt, Standing standing);
  std::optional<Precedence> precedence(Nanos now);
  Nanos rest_left(Nanos now) {
    const Nanos own = credit_.rest_left(share_);
    return share_.may_borrow() ? own : stalls_.rest_left(own, held_ != 0, now);
  }
  // A launch that is held does not make its process light by waiting.
  bool is_heavy(Nanos now) const {
    return (held_ != 0 ? held_since_ : now) < heavy_until_ || turn_.bars_visits();
  }
  bool wants_turn(bool needs_it, Nanos now) const;
  Nanos horizon(Nanos now) const {
    return std::min(turn_.horizon(), books_.stalls.has_ranks(now) ? kHorizonOfRanks : kNever);
  }
  void pay_for_idling(Nanos now);
  Nanos wait_for_gpu(Nanos now) const;

  Instruments& instruments_;
  Books books_;
  Credit& credit_ = books_.account.credit;
  TurnPage page_;
  Turn turn_{page_};
  Prices prices_;
  Cashier cashier_{books_, prices_, turn_};
  Meter meter_;
  Stalls stalls_{books_.stalls, meter_};
  Share share_{};
  int held_ = 0;
  Nanos held_since_ = 0;
  Nanos kept_out_at_ = 0;  // when a launch last waited for credit or the turn
  Nanos heavy_until_ = 0;
  int gaps_in_a_row_ = 0;
  Nanos host_bound_at_ = 0;
  Nanos launched_at_ = 0;
  Nanos expected_end_ = 0;                 // of all its work, as forecast at the latest launch
  Standing standing_ = Standing::kInTurn;  // of the latest launch
  Nanos visited_ = 0;                      // the price of all its visits
  bool is_waking_ = false;                 // it has credit to spare, and was idle or light
  Nanos grace_ = 0;                        // how long it may be idle and keep a rival waiting
  Nanos idling_paid_to_ = 0;
  Nanos timing_began_ = kNever;
  Nanos timing_left_ = 0;
};

}  // namespace gpuslice::quota::pace
