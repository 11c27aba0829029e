#include "quota/pace/cashier.h"

#include <algorithm>

namespace gpuslice::quota::pace {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// A sample that is this much longer than its price may have had another process's slice in it.
constexpr Nanos kShortestSlice = 400 * kMicrosecond;
constexpr int kMostDoubts = 4;
// Whatever the neighbours claim, the job pays for this fraction of what it measures.
constexpr int kGreatestDiscount = 4;

Nanos scale(Nanos time, Nanos numerator, Nanos denominator) {
  return static_cast<Nanos>(static_cast<double>(time) * static_cast<double>(numerator) /
                            static_cast<double>(std::max<Nanos>(denominator, 1)));
}

}  // namespace

// While the stream never waited for the host, a stretch took all the time between two samples.
// Otherwise, or if that is far more than its price, as when it has a copy in it, the price stands.
void Cashier::pay_stretch(const Stretch& stretch, Nanos begin, Nanos end) {
  if (stretch.price == 0) return;
  const Nanos span = end - begin;
  const bool ran_dry = stretch.ran_dry && turn_.company().busy_siblings == 0;
  const Nanos credible =
      2 * stretch.price + turn_.crowd(end) * (2 * stretch.price + kHardwareSlice);
  Nanos used = std::min(stretch.advance, span);
  if (ran_dry || span > credible || is_visit(stretch.standing)) {
    books_.account.measured_ns.fetch_add(used, kRelaxed);
    used = strangers_.own_part(used, end);
  } else {
    used = scale(claim(stretch.standing, begin, end), less_visits(span, stretch.price), span);
  }
  book(stretch.standing, used, stretch.advance);
}

void Cashier::pay(Sample& sample, Nanos begin, Nanos end) {
  const Nanos used = claim(sample.standing, begin, end);
  book(sample.standing, used, std::clamp<Nanos>(sample.advance - sample.charged, 0, used));
  sample.charged += used;
}

void Cashier::settle(Sample& sample, Nanos length, Nanos end) {
  // Beside other processes, the GPU has at least given this one an equal part of its time.
  const Nanos now = instruments_.now();
  const int others = std::max(1, turn_.crowd(now));
  const Nanos least = (length - others * kHardwareSlice) / (1 + others);
  const bool is_doubtful = !sample.is_new && length > sample.price + kShortestSlice;
  const Nanos likely = is_doubtful ? std::max(sample.price, least) : length;
  const Nanos own =
      is_visit(sample.standing) ? likely : less_visits(length, sample.is_new ? 0 : sample.price);

  const Nanos unused = std::max<Nanos>(0, sample.advance - sample.charged);
  book(sample.standing, -scale(sample.charged, length - own, length), unused);

  // A price goes by one doubtful run only as far as that is certain, and by several in full.
  const bool has_company =
      turn_.crowd(now) != 0 || turn_.is_contested(now) || strangers_.are_present(now);
  Price& price = prices_[sample.kernel];
  price.doubts = has_company && own > likely ? price.doubts + 1 : 0;
  if (sample.stalled && books_.stalls.has_ranks(now)) {
    // It may have been waiting for the latest pass. If such waits counted, each would lengthen the
    // next.
    const Nanos released_at = books_.stalls.released_at.load(kRelaxed);
    return price.learn_wait(released_at > 0 && released_at < end ? std::min(own, end - released_at)
                                                                 : own);
  }
  if (!sample.slow_call) price.learn(price.doubts > 0 && price.doubts < kMostDoubts ? likely : own);
}

// What the job has not yet paid for in an interval. If a rival's kernels have outlasted their turn,
// the GPU is taken to serve each busy process equally.
Nanos Cashier::claim(Standing standing, Nanos begin, Nanos end) {
  const Nanos now = instruments_.now();
  const Nanos measured = books_.account.timeline.claim(begin, end, now);
  books_.account.measured_ns.fetch_add(measured, kRelaxed);
  if (is_visit(standing)) return measured;
  const int own = 1 + turn_.company().busy_siblings;
  const Nanos part = turn_.is_contested(now) ? measured * own / (own + turn_.company().busy_rivals)
                                             : strangers_.own_part(measured, now);
  if (part < measured) intruded_at_ = now;
  return std::max(part, measured / kGreatestDiscount);
}

// Visitors say how much they used but not when, so it is taken off whatever ran over its price. The
// margin lets a price that is too high come down.
Nanos Cashier::less_visits(Nanos length, Nanos price) {
  const Nanos floor = std::max(price - price / 16, length / kGreatestDiscount);
  const Nanos discount = std::clamp<Nanos>(length - floor, 0, visits_);
  visits_ -= discount;
  return length - discount;
}

void Cashier::book(Standing standing, Nanos used, Nanos prepaid) {
  books_.busy_ns.fetch_add(used, kRelaxed);
  if (standing != Standing::kBorrowing) books_.account.credit.spend(used - prepaid);
}

bool Cashier::is_visit(Standing standing) const {
  return standing == Standing::kVisiting && turn_.is_contested(instruments_.now());
}

}  // namespace gpuslice::quota::pace
