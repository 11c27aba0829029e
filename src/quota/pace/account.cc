#include "quota/pace/account.h"

#include <bit>

namespace gpuslice::quota::pace {
namespace {

// Little, because a short job would be ahead of its share by this much for all of its life.
constexpr Nanos kOpeningBalance = 10 * kMillisecond;
// A job whose processes were all silent for this long was idle or stopped, and saves no extra.
constexpr Nanos kAbsence = 125 * kMillisecond;
// A rest ends when the job has the lesser of this credit and what it earns in this time.
constexpr Nanos kCreditAfterRest = 15 * kMillisecond;
constexpr Nanos kRestBeyondDebt = 50 * kMillisecond;

}  // namespace

void Credit::earn(Nanos now, Share share, Nanos saving_time) {
  Nanos since = earned_until_.load(kRelaxed);
  // Slightly ahead is another process's later reading. Far ahead is from before a reboot.
  if (since >= now && since - now < kSecond) return;
  if (!earned_until_.compare_exchange_strong(since, now, kRelaxed)) return;
  if (since <= 0 || since > now) {
    balance_.store(kOpeningBalance, kRelaxed);
    return;
  }
  const Nanos earned = share.earned_in(std::min(now - since, kGreatestDebt * 1000));
  const Nanos most = std::max(kSavings, now - since < kAbsence ? share.earned_in(saving_time) : 0);
  Nanos stored = balance_.load(kRelaxed);
  Nanos next = 0;
  do {
    const Nanos before = std::clamp(stored, -kGreatestDebt, kSecond);
    next = std::min(before + earned, std::max(before, most));
  } while (!balance_.compare_exchange_weak(stored, next, kRelaxed));
}

Nanos Credit::rest_left(Share share) {
  if (!share.is_guaranteed()) return kNever;
  if (!share.is_fraction()) return 0;
  const Nanos credit = balance();
  const Nanos enough = std::min(kCreditAfterRest, share.earned_in(kRestBeyondDebt));
  const bool was_resting = resting_.load(kRelaxed) != 0;
  const bool resting = credit <= 0 || (was_resting && credit < enough);
  if (resting != was_resting) resting_.store(resting ? 1 : 0, kRelaxed);
  return resting ? share.time_to_earn(enough - credit) : 0;
}

Nanos Timeline::claim(Nanos begin, Nanos end, Nanos now) {
  const auto nearest_cell = [](Nanos time) { return (time + kCell / 2) / kCell; };
  const Nanos oldest = std::max<Nanos>(0, now / kCell - Nanos{kWords - 2} * kCellsPerWord);
  const Nanos first = nearest_cell(begin);
  const Nanos last = nearest_cell(end);
  Nanos cells = std::max<Nanos>(0, std::min(last, oldest) - first);
  for (Nanos cell = std::max(first, oldest); cell < last;) {
    const Nanos index = cell / kCellsPerWord;
    const Nanos offset = cell % kCellsPerWord;
    const Nanos count = std::min(last - cell, kCellsPerWord - offset);
    const std::uint64_t mask = ((std::uint64_t{1} << count) - 1) << offset;
    const std::uint64_t lap = static_cast<std::uint64_t>(index / kWords) << kCellsPerWord;
    std::atomic<std::uint64_t>& word = words_[index % kWords];
    std::uint64_t stored = word.load(kRelaxed);
    std::uint64_t marked = 0;
    do {
      marked = (stored ^ lap) >> kCellsPerWord == 0 ? stored : lap;
    } while (!word.compare_exchange_weak(stored, marked | mask, kRelaxed));
    cells += std::popcount(mask & ~marked);
    cell += count;
  }
  return cells * kCell;
}

void Books::note_held(Nanos begin, Nanos end) const {
  const Nanos counted_to = held.counted_to.exchange(end, kRelaxed);
  if (is_within(counted_to, kSecond, end)) begin = std::max(begin, counted_to);
  // A launch that is held looks up every few milliseconds, so a long interval is a stopped process.
  if (begin < end) held.total_ns.fetch_add(std::min(end - begin, kAbsence), kRelaxed);
}

}  // namespace gpuslice::quota::pace
