// Turns what a process's events measured into what its job pays.
//
// A launch pays its price when it goes, and the difference when its sample has run. Events also
// count time in which another process had the GPU, so the rule is: pay the price, unless the events
// show a different time that no other process can account for. Not thread-safe.
#pragma once

#include "quota/pace/account.h"
#include "quota/pace/meter.h"
#include "quota/pace/strangers.h"
#include "quota/pace/turn.h"

namespace gpuslice::quota::pace {

class Cashier final : public Payer {
 public:
  Cashier(Instruments& instruments, Books books, Prices& prices, const Turn& turn)
      : instruments_(instruments), books_(books), prices_(prices), turn_(turn) {}

  void pay_stretch(const Stretch& stretch, Nanos begin, Nanos end) override;
  void pay(Sample& sample, Nanos begin, Nanos end) override;
  void settle(Sample& sample, Nanos length, Nanos end) override;
  // Visitors have used this much more of the GPU.
  void note_visits(Nanos time, bool while_busy) { visits_ = while_busy ? visits_ + time : 0; }

  // When another job last stretched one of this process's kernels.
  Nanos intruded_at() const { return intruded_at_; }
  Strangers& strangers() { return strangers_; }

 private:
  Nanos claim(Standing standing, Nanos begin, Nanos end);
  Nanos less_visits(Nanos length, Nanos price);
  void book(Standing standing, Nanos used, Nanos prepaid);
  bool is_visit(Standing standing) const;

  Instruments& instruments_;
  Books books_;
  Prices& prices_;
  const Turn& turn_;
  Strangers strangers_;
  Nanos visits_ = 0;  // not yet taken off any measurement
  Nanos intruded_at_ = 0;
};

}  // namespace gpuslice::quota::pace
