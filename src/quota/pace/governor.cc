#include "quota/pace/governor.h"

#include <algorithm>
#include <utility>

namespace gpuslice::quota::pace {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// A job with this much credit is well under its share.
constexpr Nanos kAmpleCredit = Credit::kSavings * 2 / 3;
constexpr Nanos kSavingWhileWaiting = 250 * kMillisecond;
constexpr Nanos kSavingAfterIntrusion = kSecond;
constexpr Nanos kTimeToCatchUp = 5 * kSecond;

constexpr int kNewKernelsInFlight = 2;

// Two events cost a few microseconds. While a job is alone and has credit to spare, a random one
// in kSampleWeight of its short kernels is measured, and is charged for all of them.
constexpr int kSampleWeight = 8;
// The advance on a kernel that has never been measured, and so its price if it cannot be.
constexpr Nanos kBlindPrice = kMillisecond;

constexpr Nanos kFastestTick = 100 * kMicrosecond;
constexpr Nanos kContestedTick = 2 * kMillisecond;
constexpr Nanos kSlowestTick = 8 * kMillisecond;

std::uint32_t name_job(Account& account, std::uint64_t seed) {
  std::uint32_t name = 0;
  const std::uint32_t drawn = std::max(1U, static_cast<std::uint32_t>(mix(seed, 1)));
  return account.job.compare_exchange_strong(name, drawn) ? drawn : name;
}

bool is_borrowing(std::optional<Precedence> precedence) {
  return precedence && precedence->urgency == Urgency::kBorrowing;
}

}  // namespace

Governor::Governor(Instruments& instruments, PageStore& store, Books books, std::uint64_t seed)
    : instruments_(instruments),
      books_(books),
      credit_(books.account.credit),
      page_(store, name_job(books.account, seed), static_cast<std::uint32_t>(mix(seed, 2))),
      turn_(page_),
      meter_(instruments),
      stalls_(books.stalls, meter_),
      random_(seed) {}

void Governor::set_share(Share share) {
  share_ = {std::min(share.compute, ledger::kWholeCompute), share.burst};
}

Nanos Governor::horizon(Nanos now) const { return stalls_.horizon(turn_.horizon(now), now); }

Nanos Governor::rest_left(Nanos now) {
  const Nanos own = credit_.rest_left(share_);
  return share_.may_borrow() ? own : stalls_.rest_left(own, held_ != 0, now);
}

// A job that is kept from the GPU saves more than an idle one, or it would lose part of its share
// to every long turn of a neighbour, and to all that a neighbour queued before it had to take
// turns.
Nanos Governor::saving_time(Nanos now) const {
  if (held_ == 0 && !(turn_.is_held() && turn_.is_contested(now))) return 0;
  return is_within(intruded_at_, kTimeToCatchUp, now) ? kSavingAfterIntrusion : kSavingWhileWaiting;
}

// Brings the credit up to date, and gives the job's claim to the GPU: none if it has to rest.
std::optional<Precedence> Governor::precedence(Nanos now) {
  credit_.earn(now, share_, saving_time(now));
  if (!stalls_.is_any_reported(now)) credit_.forgive(share_);
  if (rest_left(now) == 0) {
    const Urgency urgency = waking_ ? Urgency::kWaking : Urgency::kGuaranteed;
    return Precedence{urgency, now - share_.time_to_earn(credit_.balance()), job()};
  }
  if (share_.may_borrow()) return Precedence{Urgency::kBorrowing, turn_.launched_at(), job()};
  return std::nullopt;
}

void Governor::hold() {
  if (held_++ == 0) waking_ = !turn_.is_seated() && credit_.balance() > kAmpleCredit;
}

std::optional<Permit> Governor::admit(const Request& request) {
  const Nanos now = instruments_.now();
  const std::optional<Precedence> place = precedence(now);
  if (!place) return std::nullopt;
  const Backlog lane = meter_.backlog(now, request.lane);
  if (!turn_.admits(*place, lane.remaining, now) || lane.remaining >= horizon(now) ||
      lane.new_kernels >= kNewKernelsInFlight || meter_.in_flight() == Meter::kCapacity) {
    return std::nullopt;
  }
  turn_.note_launch(now);
  const int weight = draw_weight(request, lane, now);
  return weight == 0 ? Permit{} : permit(request, weight, place, now);
}

// For how many launches this one stands. The expected value is always 1.
int Governor::draw_weight(const Request& request, const Backlog& lane, Nanos now) {
  const bool spare = share_.may_borrow() || credit_.balance() > kAmpleCredit;
  // Of kernels that overlap, a sample cannot say how much.
  const bool alone =
      !turn_.is_contested(now) && turn_.crowd() == 0 && lane.launches == meter_.in_flight();
  if (!spare || !alone || !meter_.time_of(request.kernel).is_short()) return 1;
  return mix(++random_, 0) % kSampleWeight == 0 ? kSampleWeight : 0;
}

Permit Governor::permit(const Request& request, int weight, std::optional<Precedence> place,
                        Nanos now) {
  const bool borrowed = is_borrowing(place);
  const Nanos estimate = meter_.time_of(request.kernel).typical * weight;
  const Nanos price = estimate != 0 ? estimate : kBlindPrice;
  const Payment payment{.advance = borrowed ? 0 : price, .weight = weight, .borrowed = borrowed};
  credit_.spend(payment.advance);
  return {meter_.open(request, payment, now)};
}

std::optional<Permit> Governor::retry(const Request& request, Nanos& retry_at) {
  retry_at = tick();
  std::optional<Permit> granted = admit(request);
  const Nanos now = instruments_.now();
  const std::optional<Precedence> place = precedence(now);
  if (!granted && stalls_.grant_pass(request, -credit_.balance(), now)) {
    granted = permit(request, 1, place, now);
  }
  if (granted) {
    --held_;
    waking_ = false;
    stalls_.note_release(now);
    return granted;
  }
  if (!turn_.is_held() || !place) {
    kept_out_at_ = now;
    stalls_.note_kept_out(now);
  }
  retry_at = std::min(retry_at, next_retry(request, now));
  return std::nullopt;
}

Nanos Governor::next_retry(const Request& request, Nanos now) {
  const Backlog lane = meter_.backlog(now, request.lane);
  Nanos wait = kSlowestTick;
  if (const Nanos rest = rest_left(now); rest != 0 && !share_.may_borrow()) {
    wait = rest;
  } else if (turn_.is_held()) {
    // Come back when the queue is half empty, so as not to wake for every short kernel.
    wait = std::max(lane.remaining / 2, lane.remaining - horizon(now) / 2);
    if (lane.new_kernels != 0 || lane.remaining == 0) wait = (now - turn_.launched_at()) / 4;
  }
  return now + std::clamp(stalls_.wait_to_retry(wait, now), kFastestTick, kSlowestTick);
}

void Governor::launched(Launch& launch, Outcome outcome) {
  if (outcome == Outcome::kMeasured) {
    meter_.commit(launch, instruments_.now());
  } else {
    if (outcome == Outcome::kNotRun) settle(launch);
    meter_.cancel(launch);
  }
}

void Governor::pay(Launch& launch, Nanos begin, Nanos end) {
  const Nanos now = instruments_.now();
  Payment& payment = launch.payment;
  // An outlier says nothing of the launches that it stands for; its kernel is not sampled again.
  const Nanos typical = std::clamp<Nanos>(KernelTime::kErratic - payment.measured, 0, end - begin);
  payment.measured += end - begin;
  const Nanos measured =
      books_.account.timeline.claim(begin, end, now) + typical * (payment.weight - 1);
  const Nanos price =
      turn_.is_contested(now) ? turn_.own_part(measured) : unpaced_.own_part(measured, now);
  if (price < measured) intruded_at_ = now;
  books_.account.measured_ns.fetch_add(measured, kRelaxed);
  books_.busy_ns.fetch_add(price, kRelaxed);
  if (payment.borrowed) return;
  // A launch that was queued all along has kept the turn while it waited, as for a copy.
  charge_for_gap(std::clamp(launch.launched_at, begin - kLongestDrain, begin - Turn::kQuantum),
                 begin);
  const Nanos prepaid = std::min(price, payment.advance);
  payment.advance -= prepaid;
  credit_.spend(price - prepaid);
}

// Holding the turn with the GPU idle costs a waiting rival as much as a kernel does.
void Governor::charge_for_gap(Nanos earliest, Nanos end) {
  if (!turn_.is_wanted_by_rival()) return;
  const Nanos begin = std::max({meter_.last_finish(), turn_.began(), earliest});
  if (begin >= end) return;
  credit_.spend(turn_.own_part(books_.account.timeline.claim(begin, end, instruments_.now())));
}

void Governor::settle(Launch& launch) { credit_.spend(-launch.payment.advance); }

Nanos Governor::tick() {
  const Nanos began = instruments_.now();
  precedence(began);  // Earn before spending, or a full purse would lose what was earned meanwhile.
  meter_.poll(*this, stalls_.released_at());
  stalls_.report(turn_.crowd(), began);
  if (stalls_.is_stalled()) turn_.give_way();
  const Nanos now = instruments_.now();
  const std::optional<Precedence> place = precedence(now);
  const bool busy = meter_.is_busy(now);
  if (!busy && held_ == 0 && !is_borrowing(place)) {
    charge_for_gap(now - Turn::kQuantum, now);
  }
  turn_.update({.precedence = place,
                .launch_is_held = held_ != 0,
                .busy = busy,
                .idle_since = meter_.last_finish()},
               now);
  return next_tick(now);
}

Nanos Governor::next_tick(Nanos now) const {
  if (!turn_.is_seated()) return kNever;
  const Backlog backlog = meter_.backlog(now);
  Nanos wait = kSlowestTick;
  if (turn_.is_held() && turn_.is_contested(now)) {
    // The GPU idles from the end of the last kernel until somebody notices, so close in on it.
    const Nanos quiet = now - std::max(meter_.last_finish(), turn_.launched_at());
    if (!meter_.is_busy(now)) {
      wait = Turn::kGrace - quiet;
    } else if (backlog.remaining == 0) {
      wait = quiet / 32;
    } else {
      wait = backlog.remaining + (held_ == 0 ? Turn::kGrace : 0);
    }
    wait = std::min(wait, kContestedTick);
  }
  return now + std::max(stalls_.wait_to_tick(wait, now), kFastestTick);
}

bool Governor::announce() {
  const bool takes_turns = page_.announce(share_, instruments_.now());
  if (!takes_turns) meter_.note_unpaced();
  return takes_turns;
}

bool Governor::suspects_strangers() {
  const Nanos now = instruments_.now();
  return share_.is_fraction() && !turn_.is_contested(now) &&
         (unpaced_.are_present(now) || is_within(kept_out_at_, kSecond, now));
}

void Governor::observe(const Usage& usage) {
  unpaced_.observe(usage, books_.account.measured_ns.load(kRelaxed), instruments_.now());
}

void Governor::forget(std::optional<ContextHandle> context) {
  tick();
  meter_.forget(context);
}

void Governor::leave() {
  tick();
  turn_.leave(instruments_.now());
}

}  // namespace gpuslice::quota::pace
