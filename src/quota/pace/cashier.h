// Turns what a process's events measured into what its job pays.
//
// A launch pays its price when it goes, and the difference when its sample has run. Events also
// count time in which another process had the GPU, so the rule is: pay the price, unless the events
// show a different time that no other process can account for. Not thread-safe.
#pragma once

#include "quota/pace/account.h"
#include "quota/pace/meter.h"
#include "quota/pace/turn.h"
#include "quota/pace/unpaced_programs.h"

namespace gpuslice::quota::pace {

// It hears of a sample in this order: its stretch, its own time in pieces, and its end.
class Cashier {
 public:
  Cashier(Books books, Prices& prices, const Turn& turn)
      : books_(books), prices_(prices), turn_(turn) {}

  // While the stream never waited for the host, a stretch took all the time between two samples.
  // Otherwise, or if that is far more than its price, as when a copy is in it, the price stands.
  void pay_stretch(const Stretch& stretch, Nanos begin, Nanos end, Nanos now) {
    if (stretch.price == 0) return;
    const Nanos span = end - begin;
    const Nanos credible = 2 * stretch.price + turn_.crowd() * (2 * stretch.price + kHardwareSlice);
    const bool ran_dry = stretch.ran_dry && turn_.company().busy_siblings == 0;
    Nanos used = std::min(stretch.advance, span);
    if (ran_dry || span > credible || is_visit(stretch.standing)) {
      books_.account.measured_ns.fetch_add(used, kRelaxed);
      if (!turn_.is_contested()) used = own_part(used, now);
    } else {
      const Nanos own = own_part(span, now);
      used = scale(claim(begin, end, now), less_visits(own, stretch.price), own);
    }
    book(stretch.standing, used, stretch.advance);
  }

  void pay(Sample& sample, Nanos begin, Nanos end, Nanos now) {
    const Nanos used = is_visit(sample.own.standing) ? end - begin : claim(begin, end, now);
    book(sample.own.standing, used,
         std::clamp<Nanos>(sample.own.advance - sample.charged, 0, used));
    sample.charged += used;
    if (!is_visit(sample.own.standing)) sample.excused += end - begin - own_part(end - begin, now);
  }

  void settle(Sample& sample, Nanos end, Nanos now) {
    // Beside other processes, the GPU has at least given this one an equal part of its time.
    const Nanos length = std::max(end - sample.began - sample.excused, kMicrosecond);
    const int others = std::max(1, turn_.crowd());
    const Nanos certain = (length - others * kHardwareSlice) / (1 + others);
    const Nanos known = sample.is_new ? 0 : sample.own.price;
    const Nanos likely =
        known != 0 && length > known + kShortestSlice ? std::max(known, certain) : length;
    const bool visited = is_visit(sample.own.standing);
    const Nanos own = visited ? likely : less_visits(length, known);
    const Nanos unused = std::max<Nanos>(0, sample.own.advance - sample.charged);
    book(sample.own.standing, -scale(sample.charged, length - own, length), unused);

    Price& price = prices_[sample.kernel];
    const bool is_alone = turn_.crowd() == 0 && !unpaced.are_present(now);
    const bool is_trusted = !visited && (is_alone || price.on_trial != 0) && price.waits_for == 0;
    if (sample.was_overdue && books_.stalls.has_ranks(now)) {
      // If the wait for the latest pass counted, each such wait would lengthen the next. But that
      // pass may not be what it was waiting for, so such a run cannot make a kernel cheaper.
      const Nanos passed_at = books_.stalls.released_at.load(kRelaxed);
      price.learn(std::max(price.least, passed_at < end ? std::min(own, end - passed_at) : own));
      price.mean = price.least;  // How long a rank waited says nothing of the next time.
      price.waits_for = 32;
    } else if (!sample.slow_call) {
      price.learn(is_trusted ? own : std::min(own, likely));
      if (is_trusted && own > likely) price.on_trial = 256;  // It varies, so no visit has a price.
      if (!is_trusted) price.doubt((visited ? length : own) > likely && price.waits_for == 0);
    }
  }

  void book(Standing standing, Nanos used, Nanos prepaid) {
    books_.busy_ns.fetch_add(used, kRelaxed);
    if (standing != Standing::kBorrowing) books_.account.credit.spend(used - prepaid);
  }

  UnpacedPrograms unpaced;
  Nanos visits = 0;       // what visitors have used, and has not been taken off any measurement
  Nanos set_back_at = 0;  // when another job's heavy work last stretched or long delayed this one's

 private:
  // A sample that is this much longer than its price may have had another process's slice in it.
  static constexpr Nanos kShortestSlice = 400 * kMicrosecond;
  // Whatever the neighbours claim, the job pays for this fraction of what it measures.
  static constexpr int kGreatestDiscount = 4;

  static Nanos scale(Nanos time, Nanos part, Nanos whole) {
    return whole > 0 ? static_cast<Nanos>(double(time) * double(part) / double(whole)) : 0;
  }

  bool is_visit(Standing standing) const {
    return standing == Standing::kVisiting && turn_.is_contested();
  }

  // The job's part of a measured time. If a rival's kernels have outlasted their turn, the GPU is
  // taken to serve each busy process equally.
  Nanos own_part(Nanos time, Nanos now) const {
    const int own = 1 + turn_.company().busy_siblings;
    const Nanos part = turn_.is_contested() ? time * own / (own + turn_.company().busy_rivals)
                                            : unpaced.own_part(time, now);
    return std::max(part, time / kGreatestDiscount);
  }

  // What the job has not yet paid for in an interval.
  Nanos claim(Nanos begin, Nanos end, Nanos now) {
    const Nanos measured = books_.account.timeline.claim(begin, end, now);
    books_.account.measured_ns.fetch_add(measured, kRelaxed);
    if (own_part(measured, now) < measured) set_back_at = now;
    return own_part(measured, now);
  }

  // Visitors say how much they used but not when, so it is taken off whatever ran over its price.
  // The margin lets a price that is too high come down.
  Nanos less_visits(Nanos length, Nanos price) {
    const Nanos floor = std::max(price - price / 16, length / kGreatestDiscount);
    const Nanos discount = std::clamp<Nanos>(length - floor, 0, visits);
    visits -= discount;
    return length - discount;
  }

  Books books_;
  Prices& prices_;
  const Turn& turn_;
};

}  // namespace gpuslice::quota::pace
