#include "quota/pace/governor.h"

namespace gpuslice::quota::pace {
namespace {

// A light process asks for the turn while it has the first of these, and keeps it down to the
// second. So it spends on turns only credit for which it has no other use.
constexpr Nanos kAmpleCredit = Credit::kSavings * 2 / 3;
constexpr Nanos kSpareCredit = Credit::kSavings / 3;
constexpr Nanos kSavingWhileWaiting = 250 * kMillisecond;
constexpr Nanos kSavingWhenFarBehind = kSecond;
constexpr Nanos kTimeToCatchUp = 5 * kSecond;

// The longest queue of a light process: about what the GPU runs before it turns to the next.
constexpr Nanos kLongestVisit = 2 * kMillisecond;
// A process that leaves gaps in its own turn would waste turns, so it stays light when a
// neighbour's time slices make its queue grow. Its launches then wait for room.
constexpr int kGapsInARow = 4;
constexpr Nanos kHostBoundFor = 250 * kMillisecond;
constexpr int kNewKernelsInFlight = 2;
// Rivals wait this long at most for a launch that is known to be long. Then the GPU slices them.
constexpr Nanos kLongestLaunch = 800 * kMillisecond;
// How much may be launched without a wait between two events that the program records.
constexpr Nanos kLongestTiming = 10 * kMillisecond;

// An idle holder keeps a rival waiting this long if it came back as soon the last time, since a
// program that synchronises after every kernel is idle between any two. Otherwise it makes way as
// much before its last short kernel ends as a rival takes to wake.
constexpr Nanos kGrace = 500 * kMicrosecond;
constexpr Nanos kHandOver = 150 * kMicrosecond;
// An idle process stays seated this long, so that its neighbours go on allowing for it.
constexpr Nanos kLinger = 100 * kMillisecond;

constexpr Nanos kFastestTick = 50 * kMicrosecond;
constexpr Nanos kSlowestTick = 8 * kMillisecond;

bool is_borrowing(std::optional<Precedence> place) {
  return place && place->urgency == Urgency::kBorrowing;
}

}  // namespace

Governor::Governor(Instruments& instruments, PageStore& store, Books books, std::uint64_t seed)
    : instruments_(instruments),
      books_(books),
      page_(store, books.account.name(mix(seed, 1)), static_cast<std::uint32_t>(mix(seed, 2))),
      meter_(instruments, prices_, cashier_, seed) {}

// Brings the credit up to date, and gives the job's claim to the GPU: none if it has to rest.
std::optional<Precedence> Governor::precedence(Nanos now) {
  // A job that is kept from the GPU saves more than an idle one, or it would lose part of its share
  // to every long turn of a neighbour, and to all that one queued before it had to take turns.
  const bool is_kept = held_ != 0 || (turn_.is_contested() && (is_heavy(now) || turn_.is_held()));
  if (held_ != 0 && now - held_since_ > kSavingWhileWaiting / 2 && credit_.balance() > 0)
    cashier_.set_back_at = now;
  const bool is_far_behind = now - cashier_.set_back_at < kTimeToCatchUp;
  const Nanos saving_time = is_far_behind ? kSavingWhenFarBehind : kSavingWhileWaiting;
  credit_.earn(now, share_, is_kept ? saving_time : 0);
  if (!stalls_.is_any_reported(now)) credit_.forgive(share_);
  if (rest_left(now) == 0) {
    // While one rank waits for its turn, the others spin.
    const bool is_urgent = is_waking_ || books_.stalls.has_ranks(now);
    return Precedence{is_urgent ? Urgency::kWaking : Urgency::kGuaranteed,
                      now - share_.time_to_earn(credit_.balance()), page_.job()};
  }
  if (share_.may_borrow()) return Precedence::to_borrow(share_.priority, launched_at_, page_.job());
  return std::nullopt;
}

Governor::Attempt Governor::attempt(const Request& request, Nanos now) {
  return {now, precedence(now), meter_.lane_of(request.stream, now),
          request.kernel != 0 ? prices_[request.kernel] : Price{.runs = 1}};
}

std::optional<Permit> Governor::admit(const Request& request) {
  const Attempt first = attempt(request, instruments_.now());
  const Nanos idle = held_ == 0 ? first.now - meter_.drains_at() : 0;
  if (idle > 0) grace_ = idle < kGrace ? kGrace : -kHandOver;
  if (turn_.is_held()) gaps_in_a_row_ = idle > 0 ? std::min(gaps_in_a_row_ + 1, kGapsInARow) : 0;
  if (turn_.is_held() && gaps_in_a_row_ == kGapsInARow) host_bound_at_ = first.now;
  pay_for_idling(first.now);
  // A light process should not wait out a neighbour's whole turn for its occasional long kernel.
  if (!turn_.is_held() && !is_heavy(first.now) && first.price.needs_turn())
    is_waking_ = credit_.balance() > kSpareCredit;
  if (idle > kGrace && !turn_.is_held()) {
    // After a pause the neighbours must be told, and that is not for the quick way to do.
    is_waking_ = credit_.balance() > kAmpleCredit;
  } else if (const std::optional<Permit> granted = decide(first)) {
    return granted;
  }
  if (held_++ == 0) held_since_ = first.now;
  return std::nullopt;
}

std::optional<Permit> Governor::decide(const Attempt& attempt) {
  const auto& [now, place, lane, price] = attempt;
  const Nanos starts = std::max(lane.free_at, now);
  const bool is_long = price.needs_turn();
  const bool is_host_bound = !turn_.is_held() && now - host_bound_at_ < kHostBoundFor;
  if (is_long || (starts - now >= kLongestVisit && !is_host_bound) || (held_ != 0 && is_heavy(now)))
    heavy_until_ = std::max(heavy_until_, starts + price.expected() + kLongestVisit);
  if (!turn_.is_current(now)) return std::nullopt;

  const bool in_turn = place && turn_.admits(*place, starts);
  // A process that wakes need not wait for the holder to drain: it only has to make it stop.
  // Nor need one that outranks a holder who only borrows, if it has no credit that a visit would
  // cost.
  const bool cuts_in = !is_long && !share_.is_guaranteed() && place && turn_.is_owed_to(*place);
  const bool hurries = cuts_in || (is_waking_ && !is_long && credit_.balance() > kSpareCredit);
  const bool visits = !in_turn && place && (cuts_in || !is_borrowing(place)) &&
                      !turn_.bars_visits() &&
                      (!is_heavy(now) || hurries || (!is_long && books_.stalls.has_ranks(now)));
  const bool has_room =
      (starts - now < (visits || !is_heavy(now) ? kLongestVisit : horizon(now)) || hurries) &&
      lane.new_kernels < kNewKernelsInFlight && (!meter_.is_full() || meter_.drains_at() <= now);
  const bool has_leave = in_turn || visits || timing_left_ > 0;
  if (!has_leave || (price.key != 0 && !has_room)) return std::nullopt;
  return permit(attempt, visits ? Standing::kVisiting : Standing::kInTurn);
}

Permit Governor::permit(const Attempt& attempt, Standing standing) {
  const auto& [now, place, lane, price] = attempt;
  if (price.key == 0) {
    timing_began_ = now;
    timing_left_ = kLongestTiming;
    return {};
  }
  standing_ =
      is_borrowing(place) && standing != Standing::kVisiting ? Standing::kBorrowing : standing;
  const auto [advance, sample] = meter_.add(lane, price, standing_, now);
  if (standing_ != Standing::kBorrowing) credit_.spend(advance);
  if (standing_ == Standing::kVisiting) visited_ += advance;
  timing_left_ -= price.expected();
  launched_at_ = now;
  expected_end_ = std::min(meter_.drains_at(), now + kLongestLaunch);
  return {sample};
}

std::optional<Permit> Governor::retry(const Request& request, Nanos& retry_at) {
  tick();
  const Attempt again = attempt(request, instruments_.now());
  const auto& [now, place, lane, price] = again;
  if (kept_out_at_ >= held_since_)
    books_.note_held(std::max(kept_out_at_, meter_.drains_at()), now);
  std::optional<Permit> granted = decide(again);
  const bool is_resting = !place || is_borrowing(place);
  if (!granted && stalls_.grant_pass(lane, price, -credit_.balance(), is_resting, now)) {
    lane.until_sample = 0;
    granted = permit(again, Standing::kInTurn);
  }
  if (granted) {
    --held_;
    return granted;
  }

  Nanos wait = kNever;
  if (!place || !turn_.is_held()) {
    books_.stalls.kept_out_at = kept_out_at_ = now;
    lane.unmeasured = 0;  // This pause is not the program's own.
    if (!place) wait = rest_left(now);
    if (place && !is_heavy(now) && lane.free_at - now >= kLongestVisit) wait = kLongestVisit / 4;
  } else if (lane.new_kernels != 0 || meter_.is_full() || lane.overdue > 0) {
    wait = (now - launched_at_) / 4;
  } else if (lane.free_at - now >= horizon(now)) {
    wait = lane.free_at - now - horizon(now) * 3 / 4;  // until there is room for many short kernels
  }
  retry_at = now + std::max(std::min(wait, wait_for_gpu(now)), kFastestTick);
  return std::nullopt;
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
  if (!turn_.is_seated() && held_ == 0) return;
  const Nanos began = instruments_.now();
  precedence(began);  // Earn before spending, or a full purse would lose what was earned meanwhile.
  meter_.poll(turn_.crowd());
  stalls_.report(turn_.company().siblings, began);
  const Nanos now = instruments_.now();
  pay_for_idling(now);

  const bool is_running = meter_.drains_at() > began;
  if (stalls_.is_stalled() || (is_running && launched_at_ < heavy_until_))
    heavy_until_ = std::max(heavy_until_, now + kLongestVisit);
  const std::optional<Precedence> place = precedence(now);
  const bool needs_turn = is_heavy(now) || is_borrowing(place);
  const bool wants = wants_turn(needs_turn, now);
  const bool is_visit = standing_ == Standing::kVisiting && !stalls_.is_stalled();
  const Demand demand{
      .precedence = wants ? place : std::nullopt,
      .is_present = held_ != 0 || meter_.has_samples() || now < launched_at_ + kLinger,
      .is_light = !needs_turn,
      .is_busy = is_running && needs_turn && !is_visit,
      .expected_end = expected_end_,
      .visited = visited_};
  cashier_.visits += turn_.update(demand, now);
  if (!is_running || !turn_.is_held()) cashier_.visits = 0;
  if (held_ == 0 && (!wants || turn_.is_held())) is_waking_ = false;
}

bool Governor::wants_turn(bool needs_it, Nanos now) const {
  const Nanos idle = held_ != 0 ? -kSecond : now - std::max(meter_.drains_at(), launched_at_);
  if (turn_.is_held() && !turn_.is_contested()) return idle < kLinger;
  if (idle >= grace_) return false;
  // One that has cut in must go on asking, or the holder would not stop.
  const bool has_cut_in = standing_ == Standing::kVisiting && !share_.is_guaranteed();
  if (turn_.is_held() ? needs_it || !turn_.company().first_rival
                      : needs_it && (held_ != 0 || has_cut_in)) {
    return true;
  }
  if (turn_.company().holder_is_light && !needs_it) return false;  // It would only stay, to visit.
  return credit_.balance() > (turn_.is_sought() ? kSpareCredit : kAmpleCredit);
}

Nanos Governor::wait_for_gpu(Nanos now) const {
  const bool is_active = meter_.drains_at() > now - kGrace;
  Nanos wait = is_active && turn_.is_contested() ? kSlowestTick / 2 : kSlowestTick;
  if (is_active && turn_.is_sought() && turn_.company().first_rival) {
    // The GPU idles from the end of the last kernel until somebody notices, so close in on that.
    const Nanos left = meter_.drains_at() - now + (held_ == 0 ? grace_ : 0);
    wait = std::min(std::max(left, meter_.overdue() / 32), kSlowestTick / 4);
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

}  // namespace gpuslice::quota::pace
