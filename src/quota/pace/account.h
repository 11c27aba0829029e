// What the processes of one job share about their use of one GPU. It lives in the job's ledger.
//
// Processes of different releases share it, so its layout and meaning are fixed.
// Zeros are a valid start. There is no lock: a process may die between any two instructions, which
// costs the job at most the update that it was making. Whatever is read is bounded before use.
#pragma once

#include "ledger/layout.h"
#include "quota/pace/units.h"

namespace gpuslice::quota::pace {

// GPU time that the job has earned at the rate of its share, and not yet used. Debt is negative.
class Credit {
 public:
  // The most that an idle job saves, and so the most by which it exceeds its share in any window.
  static constexpr Nanos kSavings = 25 * kMillisecond;
  // Debt is forgiven beyond what takes this long to repay, so that every wait has an end.
  static constexpr Nanos kLongestRest = 10 * kSecond;
  static constexpr Nanos kGreatestDebt = 60 * kSecond;

  // Adds what has been earned since any process last called. The job may save kSavings, or what it
  // earns in `saving_time` if that is more.
  void earn(Nanos now, Share share, Nanos saving_time);
  // Limits the debt. Not while a kernel is overdue: debt is what ends the passes for a long one.
  void forgive(Share share) {
    const Nanos least = -share.earned_in(kLongestRest);
    if (balance() < least) balance_.store(least, kRelaxed);
  }
  // A negative amount is a refund.
  void spend(Nanos amount) { balance_.fetch_sub(amount, kRelaxed); }
  Nanos balance() const { return std::clamp(balance_.load(kRelaxed), -kGreatestDebt, kSecond); }

  // How long until the job may launch on its own credit; 0 if it may now. Once the credit is gone
  // the job rests until it has saved enough for a turn that is worth the hand-over.
  Nanos rest_left(Share share);

 private:
  std::atomic<Nanos> balance_;
  std::atomic<Nanos> earned_until_;
  std::atomic<std::uint32_t> resting_;
};

// The recent moments for which the job has been charged. Kernels of several streams overlap, and
// those of several processes stretch each other, so what a job used is the union of its kernels'
// intervals and not their sum.
class Timeline {
 public:
  // Marks an interval, and returns how much of it was not yet marked. The answer is rounded to
  // cells without bias. Time from before the last 50 ms always counts as new.
  Nanos claim(Nanos begin, Nanos end, Nanos now);

 private:
  static constexpr Nanos kCell = 64 * kMicrosecond;
  static constexpr int kCellsPerWord = 48;  // the other bits say which lap of the ring it holds
  static constexpr int kWords = 20;

  std::array<std::atomic<std::uint64_t>, kWords> words_;
};

// Where the job's processes say that a kernel is overdue. It may be waiting for a launch that is
// being held back, perhaps on another GPU, so a job has one board for all of its GPUs.
struct StallBoard {
  std::atomic<Nanos> reported_at;
  std::atomic<Nanos> overdue;        // by how much
  std::atomic<Nanos> outlasted;      // when it was last known to be unfinished
  std::atomic<Nanos> kept_out_at;    // when a launch was last waiting for credit or a turn
  std::atomic<Nanos> released_at;    // when a launch last went by a pass
  std::atomic<Nanos> ranks_seen_at;  // when one last went for the sake of another stream
  std::atomic<Nanos> rest_ends;      // a job with ranks rests on all its GPUs until then

  // Whether the job has needed a pass of late.
  bool has_ranks(Nanos now) const {
    return is_within(ranks_seen_at.load(kRelaxed), 2 * Credit::kLongestRest, now);
  }
};

struct Account {
  std::atomic<std::uint32_t> job;          // its name on the turn page, drawn by the first process
  std::atomic<std::uint64_t> measured_ns;  // between events, before any discount
  Credit credit;
  StallBoard stalls;
  Timeline timeline;

  std::uint32_t name(std::uint64_t random) {
    std::uint32_t none = 0;
    job.compare_exchange_strong(none, std::max(1U, static_cast<std::uint32_t>(random)));
    return job;
  }
};
static_assert(sizeof(Account) == ledger::kPacingSize);

// The job's shared state for one GPU.
struct Books {
  Books(ledger::GpuRecord& gpu, ledger::GpuRecord& first)
      : account(reinterpret_cast<Account&>(gpu.pacing)),
        stalls(reinterpret_cast<Account&>(first.pacing).stalls),
        busy_ns(gpu.busy_ns),
        held(gpu.held) {}

  Account& account;
  StallBoard& stalls;
  std::atomic<std::uint64_t>& busy_ns;
  ledger::HeldTime& held;

  // Counts the part of an interval that no other thread of the job has counted.
  void note_held(Nanos begin, Nanos end) const;
};

}  // namespace gpuslice::quota::pace
