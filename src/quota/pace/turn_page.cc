#include "quota/pace/turn_page.h"

#include <bit>

namespace gpuslice::quota::pace {
namespace {

constexpr Nanos kAnnouncementLease = 10 * TurnPage::kAnnounceEvery;

// A lease that runs for too long is garbage. The margin is for a reader whose `now` is old.
bool is_running(Nanos expires, Nanos length, Nanos now) {
  return expires > now && expires <= now + 2 * length;
}

std::uint32_t seal_of(Seat seat) {
  seat.seal = 0;
  std::uint64_t hash = kTurnPageVersion;
  for (const std::uint64_t word : std::bit_cast<std::array<std::uint64_t, 6>>(seat)) {
    hash = mix(hash, word);
  }
  return static_cast<std::uint32_t>(hash);
}

bool is_taken(const Seat& seat, Nanos now) {
  return is_running(seat.expires, kLease, now) && seat.seal == seal_of(seat);
}

}  // namespace

Company TurnPage::look(Nanos now) {
  store_.read(std::as_writable_bytes(std::span(&copy_, 1)));
  Company company{};
  seat_ = nullptr;
  for (Seat& seat : copy_.seats) {
    if (!is_taken(seat, now)) continue;
    const bool holding = (seat.flags & Seat::kHolding) != 0;
    const int busy = (seat.flags & Seat::kBusy) != 0 ? 1 : 0;
    if (seat.job != job_) {
      ++company.rivals;
      company.busy_rivals += busy;
      company.holder_is_light |= (seat.flags & Seat::kLight) != 0;
      company.has_elder |= (seat.flags & Seat::kKnowsVisits) == 0;
      if (!holding) {
        const Visitor seen{seat.process, std::max<Nanos>(seat.turn_began, 0)};
        const Visitor last = std::exchange(visitors_[&seat - copy_.seats.data()], seen);
        if (last.process == seen.process)
          company.visits += std::clamp<Nanos>(seen.visited - last.visited, 0, kLease);
      }
      if (holding && seat.expected_end > now - kLongestDrain) {
        company.holding_rival = seat.job;
        company.holder = seat.precedence();
      }
      if ((seat.flags & Seat::kWaiting) != 0) {
        company.first_rival =
            std::min(seat.precedence(), company.first_rival.value_or(seat.precedence()));
      }
    } else if (seat.process != process_) {
      ++company.siblings;
      company.busy_siblings += busy;
      if (holding) company.sibling_turn_began = std::clamp<Nanos>(seat.turn_began, 0, now);
    } else {
      seat_ = &seat;
    }
  }
  return company;
}

void TurnPage::sit(Seat seat, Nanos now) {
  if (seat.flags == 0) {
    if (seat_ != nullptr) store(*seat_, Seat{});
    seat_ = nullptr;
    return;
  }
  const bool same = seat_ != nullptr && seat_->flags == seat.flags &&
                    seat_->urgency == seat.urgency && seat_->owed_since == seat.owed_since &&
                    seat_->turn_began == seat.turn_began &&
                    seat.expected_end - seat_->expected_end < kLease;
  if (same && seat_->expires - now > kLease * 4 / 5) return;
  if (seat_ == nullptr) seat_ = find_seat(now);
  if (seat_ == nullptr) return;
  seat.job = job_;
  seat.process = process_;
  seat.expires = now + kLease;
  seat.seal = seal_of(seat);
  store(*seat_, seat);
}

// Processes start from different places. Should two still choose alike, one moves at its next look.
Seat* TurnPage::find_seat(Nanos now) {
  for (std::size_t i = 0; i < copy_.seats.size(); ++i) {
    Seat& seat = copy_.seats[(process_ + i) % copy_.seats.size()];
    if (!is_taken(seat, now)) return &seat;
  }
  return nullptr;
}

void TurnPage::renew(Nanos& until, Nanos now) {
  if (!is_running(until, kAnnouncementLease, now) || until - now < kAnnouncementLease / 2)
    store(until, now + kAnnouncementLease);
}

// Returns whether a job of another priority is here. Among normal ones alone, nobody writes.
bool TurnPage::announce_priority(int priority, Nanos now) {
  Nanos& own = copy_.head.borrower_until[priority + 1];
  const bool has_other = std::ranges::any_of(copy_.head.borrower_until, [&](const Nanos& until) {
    return &until != &own && is_running(until, kAnnouncementLease, now);
  });
  if (has_other || priority != 0) renew(own, now);
  return has_other;
}

bool TurnPage::announce(Share share, Nanos now) {
  TurnPageHead& head = copy_.head;
  store_.read(std::as_writable_bytes(std::span(&head, 1)));
  const auto is_here = [&](Nanos until) { return is_running(until, kAnnouncementLease, now); };
  if (!share.is_guaranteed() && !announce_priority(share.priority, now) &&
      !is_here(head.guaranteed_until)) {
    return false;
  }
  renew(share.is_guaranteed() ? head.guaranteed_until : head.unlimited_until, now);
  return share.compute < ledger::kWholeCompute || is_here(head.unlimited_until);
}

}  // namespace gpuslice::quota::pace
