// Decides when one process may launch on one GPU.
//
// A launch goes when the job has credit or may borrow, has the turn, and has little enough queued
// on that stream. It is paid for in advance by estimate, and settled by measurement. stalls.h
// has the one exception.
//
// The governor never sleeps, and knows the world only through Instruments and a PageStore, so tests
// run it on a virtual clock. Not thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "quota/pace/account.h"
#include "quota/pace/meter.h"
#include "quota/pace/stalls.h"
#include "quota/pace/turn.h"
#include "quota/pace/turn_page.h"
#include "quota/pace/units.h"
#include "quota/pace/unpaced_programs.h"

namespace gpuslice::quota::pace {

// Leave to launch. If `measured` is set, record its events around the launch and call `launched`.
struct Permit {
  Launch* measured;
};

enum class Outcome {
  kMeasured,
  kUnmeasured,  // it ran, but the driver refused one of its events; the advance is its price
  kNotRun,
};

// The job's shared state for this GPU.
struct Books {
  Account& account;
  StallBoard& stalls;
  std::atomic<std::uint64_t>& busy_ns;
};

class Governor final : private Payer {
 public:
  // `seed` must differ between processes.
  Governor(Instruments& instruments, PageStore& store, Books books, std::uint64_t seed);

  void set_share(Share share);

  // The quick way in: no system call and no query. If it refuses, call `hold`, then `retry` until
  // that succeeds.
  std::optional<Permit> admit(const Request& request);
  void hold();
  // On a refusal, sets `retry_at`. A ring of the bell is reason to come back sooner.
  std::optional<Permit> retry(const Request& request, Nanos& retry_at);
  void launched(Launch& launch, Outcome outcome);

  // Measures, and keeps or hands on the turn. Returns when to call again, or kNever for "after the
  // next launch".
  Nanos tick();
  // Whether a held launch is doing what `tick` would.
  bool is_holding_launch() const { return held_ != 0; }

  // Whether NVML's view would help: the job is being held back, and no rival explains why.
  bool suspects_strangers();
  void observe(const Usage& usage);

  // As TurnPage's and Meter's.
  bool announce();
  // None while nobody would ring it.
  std::optional<std::uint32_t> bell() const {
    return turn_.is_seated() ? std::optional(page_.bell()) : std::nullopt;
  }
  std::uint32_t job() const { return page_.job(); }
  void forget(std::optional<ContextHandle> context);
  // For a process that is ending.
  void leave();

 private:
  void pay(Launch& launch, Nanos begin, Nanos end) override;
  void settle(Launch& launch) override;

  std::optional<Precedence> precedence(Nanos now);
  Nanos saving_time(Nanos now) const;
  Nanos rest_left(Nanos now);
  Nanos horizon(Nanos now) const;
  int draw_weight(const Request& request, const Backlog& lane, Nanos now);
  Permit permit(const Request& request, int weight, std::optional<Precedence> place, Nanos now);
  void charge_for_gap(Nanos earliest, Nanos end);
  Nanos next_retry(const Request& request, Nanos now);
  Nanos next_tick(Nanos now) const;

  Instruments& instruments_;
  Books books_;
  Credit& credit_;
  TurnPage page_;
  Turn turn_;
  Meter meter_;
  Stalls stalls_;
  UnpacedPrograms unpaced_;
  Share share_{};
  int held_ = 0;
  bool waking_ = false;
  Nanos kept_out_at_ = 0;
  Nanos intruded_at_ = 0;  // when a kernel was last stretched by another job's
  std::uint64_t random_;
};

}  // namespace gpuslice::quota::pace
