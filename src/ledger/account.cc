#include "ledger/account.h"

#include <cerrno>
#include <ctime>

namespace gpuslice::ledger {
namespace {

// A process is undecided for a few instructions, unless it is preempted or stopped there. After
// this long its reservation counts, as it would have one instruction later.
constexpr std::int64_t kLongestWaitNs = 10'000'000;

std::int64_t now_ns() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

void nap() {
  const int error = errno;
  const timespec duration{.tv_nsec = 50'000};
  nanosleep(&duration, nullptr);
  errno = error;
}

}  // namespace

Tally Account::recount(Scrutiny scrutiny) {
  turnover_ = record_->turnover.load(std::memory_order_acquire);
  const Tally tally = view_->tally_others(gpu_, scrutiny);
  others_ = tally.damaged ? kUnknown : tally.bytes;
  return tally;
}

Verdict Account::look_closer(std::uint64_t bytes, std::uint64_t limit) {
  recount(Scrutiny::kPulse);
  if (fits(bytes, limit)) return Verdict::kGranted;
  for (const std::int64_t deadline = now_ns() + kLongestWaitNs;; nap()) {
    const Tally tally = recount(Scrutiny::kLocks);
    if (tally.damaged) return Verdict::kDamaged;
    if (fits(bytes, limit)) return Verdict::kGranted;
    if (!tally.undecided || now_ns() > deadline) return Verdict::kRefused;
  }
}

void Account::raise_peak() {
  if (recount(Scrutiny::kPulse).damaged) return;
  const std::uint64_t total = others_ + held_;
  std::uint64_t peak = record_->peak_memory;
  while (peak < total && !record_->peak_memory.compare_exchange_weak(peak, total)) {
  }
}

}  // namespace gpuslice::ledger
