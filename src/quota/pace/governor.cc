#include "quota/pace/governor.h"

#include <algorithm>
#include <utility>

namespace gpuslice::quota::pace {
namespace {

// A light process asks for the turn while it has the first of these, and keeps it down to the
// second. So it spends on turns only credit for which it has no other use.
constexpr Nanos kAmpleCredit = Credit::kSavings * 2 / 3;
constexpr Nanos kSpareCredit = Credit::kSavings / 3;
constexpr Nanos kSavingWhileWaiting = 250 * kMillisecond;
constexpr Nanos kSavingAfterIntrusion = kSecond;
constexpr Nanos kTimeToCatchUp = 5 * kSecond;

// The longest queue of a light process: about what the GPU runs before it turns to the next.
constexpr Nanos kLongestVisit = 2 * kMillisecond;
constexpr int kNewKernelsInFlight = 2;
// Rivals wait this long at most for a launch that is known to be long. Then the GPU slices them.
constexpr Nanos kLongestLaunch = 800 * kMillisecond;
// How much may be launched without a wait between two events that the program records.
constexpr Nanos kLongestTiming = 10 * kMillisecond;

// An idle holder keeps a rival waiting this long if it came back as soon the last time, since a
// program that synchronises after every kernel is idle between any two.
constexpr Nanos kGrace = 500 * kMicrosecond;
// An idle process stays seated this long, so that its next launch needs no system call.
constexpr Nanos kLinger = 100 * kMillisecond;

constexpr Nanos kFastestTick = 50 * kMicrosecond;
constexpr Nanos kContestedTick = 2 * kMillisecond;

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
      meter_(instruments, prices_, seed),
      cashier_(instruments, books, prices_, turn_),
      stalls_(books.stalls, meter_) {}

void Governor::set_share(Share share) {
  share_ = {std::min(share.compute, ledger::kWholeCompute), share.burst};
}

Nanos Governor::rest_left(Nanos now) {
  const Nanos own = credit_.rest_left(share_);
  return share_.may_borrow() ? own : stalls_.rest_left(own, held_ != 0, now);
}

// Brings the credit up to date, and gives the job's claim to the GPU: none if it has to rest.
//
// A job that is kept from the GPU saves more than an idle one, or it would lose part of its share
// to every long turn of a neighbour, and to all that a neighbour queued before it had to take
// turns.
std::optional<Precedence> Governor::precedence(Nanos now) {
  const bool is_kept =
      held_ != 0 || ((now < heavy_until_ || turn_.is_held()) && turn_.is_contested(now));
  const bool is_far_behind = is_within(cashier_.intruded_at(), kTimeToCatchUp, now) ||
                             (held_ != 0 && now - held_since_ > kSavingWhileWaiting / 2);
  const Nanos saving_time = is_far_behind ? kSavingAfterIntrusion : kSavingWhileWaiting;
  credit_.earn(now, share_, is_kept ? saving_time : 0);
  if (!stalls_.is_any_reported(now)) credit_.forgive(share_);
  if (rest_left(now) == 0) {
    // While one rank waits for its turn, the others spin.
    const bool is_urgent = is_waking_ || stalls_.has_ranks(now);
    const Urgency urgency = is_urgent ? Urgency::kWaking : Urgency::kGuaranteed;
    return Precedence{urgency, now - share_.time_to_earn(credit_.balance()), job()};
  }
  if (share_.may_borrow()) return Precedence{Urgency::kBorrowing, launched_at_, job()};
  return std::nullopt;
}

std::optional<Permit> Governor::admit(const Request& request) {
  const Nanos now = instruments_.now();
  const Nanos idle = now - meter_.drains_at();
  if (idle > 0 && held_ == 0) is_brisk_ = idle < kGrace;
  pay_for_idling(now);
  // After a pause the neighbours must be told, and that is not for the quick way to do.
  const bool wakes = idle > kGrace && held_ == 0 && !turn_.is_held();
  if (std::optional<Permit> granted = wakes ? std::nullopt : decide(request, now)) return granted;
  if (wakes) is_waking_ = precedence(now) && credit_.balance() > kAmpleCredit;
  if (held_++ == 0) held_since_ = now;
  return std::nullopt;
}

std::optional<Permit> Governor::decide(const Request& request, Nanos now) {
  const std::optional<Precedence> place = precedence(now);
  Lane& lane = meter_.lane_of(request.stream, now);
  const Price& price = request.kernel != 0 ? prices_[request.kernel] : Price{.runs = 1};
  const Nanos backlog = std::max<Nanos>(0, lane.free_at - now);
  const bool is_long = price.expected() >= kLongKernel;
  if (is_long || backlog >= kLongestVisit || (held_ != 0 && held_since_ < heavy_until_)) {
    heavy_until_ = std::max(heavy_until_, now + backlog + price.expected() + kLongestVisit);
  }
  if (!turn_.is_current(now)) return std::nullopt;

  const bool in_turn = place && turn_.admits(*place, backlog, now);
  // A process that wakes need not wait for the holder to drain: it only has to make it stop.
  const bool hurries = is_waking_ && !is_long && credit_.balance() > kSpareCredit;
  const bool visits = place && !is_borrowing(place) && !turn_.bars_visits(now) &&
                      (hurries || !is_heavy(now) || (!is_long && stalls_.has_ranks(now)));
  const bool is_timed = timing_left_ > 0 && request.kernel != 0;
  if (!in_turn && !visits && !is_timed) return std::nullopt;
  if (request.kernel == 0) {
    timing_began_ = now - 1;
    timing_left_ = kLongestTiming;
    return Permit{};
  }
  if ((backlog >= horizon(now) && is_heavy(now) && !hurries) ||
      lane.new_kernels >= kNewKernelsInFlight || (meter_.is_full() && meter_.drains_at() > now)) {
    return std::nullopt;
  }
  if (is_borrowing(place)) return permit(lane, price, Standing::kBorrowing, now);
  return permit(lane, price, visits && !in_turn ? Standing::kVisiting : Standing::kInTurn, now);
}

Permit Governor::permit(Lane& lane, const Price& price, Standing standing, Nanos now) {
  const Nanos advance = meter_.advance_for(lane, price, now);
  if (standing != Standing::kBorrowing) credit_.spend(advance);
  if (standing == Standing::kVisiting) visited_ += advance;
  timing_left_ -= price.expected();
  standing_ = standing;
  launched_at_ = now;
  return {meter_.add(lane, price, standing, now)};
}

// What is queued cannot be taken back, so this is how long a rival may have to wait. Too little,
// and a late wake-up leaves the GPU idle.
Nanos Governor::horizon(Nanos now) const {
  return std::min(turn_.horizon(now), stalls_.has_ranks(now) ? kHorizonOfRanks : kNever);
}

std::optional<Permit> Governor::retry(const Request& request, Nanos& retry_at) {
  tick();
  const Nanos now = instruments_.now();
  std::optional<Permit> granted = decide(request, now);
  const std::optional<Precedence> place = precedence(now);
  Lane& lane = meter_.lane_of(request.stream, now);
  const Price& price = request.kernel != 0 ? prices_[request.kernel] : Price{.runs = 1};
  if (!granted &&
      stalls_.grant_pass(lane, price, -credit_.balance(), !place || is_borrowing(place), now)) {
    const Standing standing = is_borrowing(place) ? Standing::kBorrowing : Standing::kInTurn;
    lane.until_sample = 0;
    granted = request.kernel != 0 ? permit(lane, price, standing, now) : Permit{};
  }
  const bool is_kept_out = !place || !turn_.is_held();
  if (kept_out_at_ >= held_since_)
    books_.note_held(std::max(kept_out_at_, meter_.drains_at()), now);
  if (granted) {
    --held_;
    return granted;
  }

  Nanos wait = wait_for_gpu(now);
  if (is_kept_out) {
    kept_out_at_ = now;
    stalls_.note_kept_out(now);
    if (!place) wait = std::min(wait, rest_left(now));
  } else if (lane.new_kernels != 0 || meter_.is_full() || lane.overdue > 0) {
    wait = std::min(wait, (now - launched_at_) / 4);
  } else if (lane.free_at - now >= horizon(now)) {
    // Come back when the queue has room for many short kernels.
    wait = std::min(wait, lane.free_at - now - horizon(now) * 3 / 4);
  }
  retry_at = now + std::max(wait, kFastestTick);
  return std::nullopt;
}

bool Governor::begins_timing() {
  timing_left_ = 0;
  return launched_at_ < std::exchange(timing_began_, kNever);
}

void Governor::launched(Sample& sample, Outcome outcome) {
  if (outcome == Outcome::kMeasured) return meter_.commit(sample);
  if (outcome == Outcome::kNotRun) {
    sample.lane->free_at -= sample.price;
    if (sample.standing != Standing::kBorrowing) credit_.spend(-sample.advance);
  }
  meter_.cancel(sample);
}

// Holding the turn with the GPU idle costs a waiting rival as much as a kernel does.
void Governor::pay_for_idling(Nanos now) {
  const Nanos since = std::max({meter_.drains_at(), idling_paid_to_, now - Turn::kQuantum});
  idling_paid_to_ = now;
  if (since < now && turn_.is_held() && turn_.company().first_rival &&
      turn_.company().busy_siblings == 0 && standing_ != Standing::kBorrowing) {
    credit_.spend(now - since);
  }
}

void Governor::tick() {
  const Nanos began = instruments_.now();
  if (!turn_.is_seated() && held_ == 0) return;
  precedence(began);  // Earn before spending, or a full purse would lose what was earned meanwhile.
  meter_.poll(cashier_, turn_.crowd(began));
  stalls_.report(turn_.company().siblings, began);
  const Nanos now = instruments_.now();
  if (stalls_.is_stalled()) {
    turn_.give_way();
    heavy_until_ = std::max(heavy_until_, now + kSlowestTick);
  }
  pay_for_idling(now);

  const std::optional<Precedence> place = precedence(now);
  const bool is_running = meter_.drains_at() > began;
  if (is_running && launched_at_ < heavy_until_)
    heavy_until_ = std::max(heavy_until_, now + kLongestVisit);
  const bool needs_turn =
      is_heavy(now) || is_borrowing(place) || (held_ != 0 && held_since_ < heavy_until_);
  const bool wants = wants_turn(needs_turn, now);
  const Nanos visits = turn_.update(
      {.precedence = place,
       .wants_turn = wants,
       .busy =
           is_running && needs_turn && (standing_ != Standing::kVisiting || stalls_.is_stalled()),
       .is_present =
           held_ != 0 || is_running || meter_.has_samples() ||
                   now - launched_at_<kLinger, .expected_end = meter_.overdue()> 0
               ? launched_at_
               : std::clamp(meter_.drains_at(), launched_at_, launched_at_ + kLongestLaunch),
       .visited = visited_},
      now);
  cashier_.note_visits(visits, is_running && turn_.is_held());
  if (held_ == 0 && (!wants || turn_.is_held())) is_waking_ = false;
}

bool Governor::wants_turn(bool needs_it, Nanos now) const {
  const Nanos idle = held_ != 0 ? -1 : now - std::max(meter_.drains_at(), launched_at_);
  if (turn_.is_held() && !turn_.is_contested(now)) return idle < kLinger;
  if (idle >= (is_brisk_ ? kGrace : 0)) return false;
  if (turn_.is_held() && (needs_it || !turn_.company().first_rival)) return true;
  return (needs_it && held_ != 0) ||
         credit_.balance() > (turn_.is_sought() ? kSpareCredit : kAmpleCredit);
}

// The GPU idles from the end of the last kernel until somebody notices, so close in on it while a
// rival is waiting.
Nanos Governor::wait_for_gpu(Nanos now) const {
  Nanos wait = kSlowestTick;
  if (turn_.is_contested(now) && meter_.drains_at() > now - kGrace) wait = 2 * kContestedTick;
  if (turn_.is_sought() && turn_.company().first_rival && meter_.drains_at() > now - kGrace) {
    const Nanos left = meter_.drains_at() - now + (is_brisk_ && held_ == 0 ? kGrace : 0);
    wait =
        std::clamp(left, std::min(meter_.overdue().value_or(0), now - launched_at_) / 32, kNever);
    wait = std::min(wait, kContestedTick);
  }
  // The holder should hear of a visit before its own kernels have ended.
  if (standing_ == Standing::kVisiting) wait = std::min(wait, now - held_since_ + kGrace / 4);
  return std::min(wait, stalls_.longest_sleep(now));
}

Nanos Governor::next_tick() const {
  if (!turn_.is_seated()) return kNever;
  const Nanos now = instruments_.now();
  return now + (held_ != 0 ? kSlowestTick : std::max(wait_for_gpu(now), kFastestTick));
}

bool Governor::announce() {
  const bool takes_turns = page_.announce(share_, instruments_.now());
  if (!takes_turns) meter_.note_unpaced();
  return takes_turns;
}

bool Governor::suspects_strangers() {
  const Nanos now = instruments_.now();
  return share_.is_fraction() && !turn_.is_contested(now) &&
         (cashier_.strangers().are_present(now) || is_within(kept_out_at_, kSecond, now));
}

void Governor::observe(const Usage& usage) {
  cashier_.strangers().observe(usage, books_.account.measured_ns, instruments_.now());
}

void Governor::forget(std::optional<ContextHandle> context) {
  tick();
  meter_.forget(context);
}

void Governor::leave() {
  tick();
  turn_.update({}, instruments_.now());
}

}  // namespace gpuslice::quota::pace
