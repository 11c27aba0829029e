// Decides when one process may launch on one GPU.
//
// A launch needs credit, unless the job may borrow. A *light* process, whose kernels are short and
// whose queue stays short, needs nothing more: it *visits* during other jobs' turns. A *heavy* one
// needs the turn, and may queue only so far ahead. stalls.h has the one exception.
//
// The governor never sleeps, and knows the world only through Instruments and a PageStore, so tests
// run it on a virtual clock. Not thread-safe.
#pragma once

#include <cstdint>
#include <optional>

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

enum class Outcome {
  kMeasured,
  kUnmeasured,  // it ran, but the driver refused one of its events; its price stands
  kNotRun,
};

class Governor {
 public:
  // How long a process that is not idle may go without a tick.
  static constexpr Nanos kSlowestTick = 8 * kMillisecond;

  // `seed` must differ between processes.
  Governor(Instruments& instruments, PageStore& store, Books books, std::uint64_t seed);

  void set_share(Share share);

  // The quick way in: no system call and no query. After a refusal the launch is held: call `retry`
  // until that succeeds. It sets `retry_at`, and a ring of the bell is reason to come back sooner.
  std::optional<Permit> admit(const Request& request);
  std::optional<Permit> retry(const Request& request, Nanos& retry_at);
  void launched(Sample& sample, Outcome outcome);
  // The program is about to record an event that has a time. True if that seems to be the first of
  // a pair; the caller then asks leave with no kernel, so that any wait comes before the event.
  bool begins_timing();

  // Measures, and keeps or hands on the turn.
  void tick();
  // When to tick again, or kNever for "after the next launch that is held".
  Nanos next_tick() const;

  // Whether NVML's view would help: the job is being held back, and no rival explains why.
  bool suspects_strangers();
  void observe(const Usage& usage);

  // As TurnPage's and Meter's.
  bool announce();
  std::uint32_t bell() const { return page_.bell(); }
  std::uint32_t job() const { return page_.job(); }
  void forget(std::optional<ContextHandle> context);
  // For a process that is ending.
  void leave();

 private:
  std::optional<Permit> decide(const Request& request, Nanos now);
  Permit permit(Lane& lane, const Price& price, Standing standing, Nanos now);
  std::optional<Precedence> precedence(Nanos now);
  Nanos rest_left(Nanos now);
  bool is_heavy(Nanos now) const { return now < heavy_until_ || turn_.bars_visits(now); }
  bool wants_turn(bool needs_it, Nanos now) const;
  Nanos horizon(Nanos now) const;
  void pay_for_idling(Nanos now);
  Nanos wait_for_gpu(Nanos now) const;

  Instruments& instruments_;
  Books books_;
  Credit& credit_;
  TurnPage page_;
  Turn turn_;
  Prices prices_;
  Meter meter_;
  Cashier cashier_;
  Stalls stalls_;
  Share share_{};
  int held_ = 0;
  Nanos held_since_ = 0;
  Nanos heavy_until_ = 0;
  Nanos launched_at_ = 0;
  Standing standing_ = Standing::kInTurn;  // of the latest launch
  Nanos visited_ = 0;                      // the price of all its visits
  bool is_waking_ = false;                 // back from being idle, with credit to spare
  bool is_brisk_ = true;                   // its last pause was shorter than kGrace
  Nanos idling_paid_to_ = 0;
  Nanos timing_began_ = kNever;
  Nanos timing_left_ = 0;
  Nanos kept_out_at_ = 0;
};

}  // namespace gpuslice::quota::pace
