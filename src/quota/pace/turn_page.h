// The page on which the jobs of one GPU agree whose turn it is.
//
// Rules:
// - Any neighbour can fill the page with garbage or truncate it. So it is copied in and out, and
//   never touched through a mapping, which could raise SIGBUS.
// - A process writes only its own seat, whole. A seat counts only while its lease runs and its seal
//   is right, so zeros, garbage, a torn copy, a dead process and another version all read as empty.
// - The page can make a job wait for a bounded time. It cannot give a job credit, though valid
//   seats that claim to be busy or to visit can lower its charges, by a bounded factor.
// - Exclusion is best effort. Two jobs that both take the turn are only measured less exactly.
#pragma once

#include "ledger/terms.h"
#include "quota/pace/units.h"

namespace gpuslice::quota::pace {

inline constexpr std::uint64_t kTurnPageVersion = 1;

// How long a killed or stopped process can hold up its neighbours.
inline constexpr Nanos kLease = 50 * kMillisecond;
// A holder is waited for no longer than this after its kernels should have ended.
inline constexpr Nanos kLongestDrain = 200 * kMillisecond;

enum class Urgency : std::uint16_t {
  kWaking,  // within its guarantee, and back from being idle: it will probably be brief
  kGuaranteed,
  kBorrowing,
};

// The least goes first: by claim, and then whoever has been owed the longest.
struct Precedence {
  Urgency urgency;
  Nanos owed_since;
  std::uint32_t job;
  auto operator<=>(const Precedence&) const = default;

  // A borrower's priority moves its time by an age, so that a process which knows nothing of
  // priorities puts the seats in the same order.
  static constexpr int kAgeBits = 60;
  static constexpr Precedence to_borrow(int priority, Nanos launched_at, std::uint32_t job) {
    return {Urgency::kBorrowing, launched_at - priority * (Nanos{1} << kAgeBits), job};
  }
  constexpr Nanos age() const { return owed_since >> kAgeBits << kAgeBits; }
  constexpr bool borrows_before(const Precedence& other) const {
    return urgency == Urgency::kBorrowing && other.urgency == Urgency::kBorrowing &&
           age() < other.age();
  }
  // By its claim, and not just by having waited longer.
  constexpr bool outranks(const Precedence& other) const {
    return urgency < other.urgency || borrows_before(other);
  }
};

// One process that has launched of late, or is about to.
struct Seat {
  // A process from a release that had no visits lacks kKnowsVisits, and is an *elder*.
  enum Flag : std::uint8_t { kWaiting = 1, kHolding = 2, kBusy = 4, kKnowsVisits = 8, kLight = 16 };

  std::uint32_t job;
  std::uint32_t process;
  Nanos expires;
  Nanos owed_since;    // kWaiting; and kHolding, if it borrows
  Nanos turn_began;    // kHolding; otherwise the price of all the process's visits
  Nanos expected_end;  // kHolding
  std::uint16_t flags;
  Urgency urgency;  // as owed_since
  std::uint32_t seal;

  Precedence precedence() const { return {urgency, owed_since, job}; }
};

struct TurnPageHead {
  std::uint32_t bell;  // a futex, changed before each ring
  std::uint32_t unused;
  // Until when a job with a guarantee, and a yielding one with no limit, are known to be here.
  Nanos guaranteed_until;
  Nanos unlimited_until;
  std::array<Nanos, 3> borrower_until;  // the same for each priority, from the lowest
  std::array<std::uint64_t, 2> spare;
};

struct TurnPageLayout {
  TurnPageHead head;
  std::array<Seat, 340> seats;
};
static_assert(sizeof(Seat) == 48 && sizeof(TurnPageLayout) == ledger::kTurnPageSize);

// Where the bytes are kept. Failures are silent, and what cannot be read is zeros.
class PageStore {
 public:
  virtual void read(std::span<std::byte> from_start) = 0;
  virtual void write(std::size_t offset, std::span<const std::byte> bytes) = 0;
  // Wakes that job's processes, and perhaps others.
  virtual void wake(std::uint32_t job) = 0;

 protected:
  ~PageStore() = default;
};

// The other seats, as one process sees them. A rival is another job; a sibling is in this one.
struct Company {
  std::optional<std::uint32_t> holding_rival;
  Precedence holder;  // which says no more than whether it borrows, and at what priority
  std::optional<Precedence> first_rival;  // of those that wait
  std::optional<Nanos> sibling_turn_began;
  int rivals, busy_rivals;
  int siblings, busy_siblings;
  bool has_elder, holder_is_light;
  Nanos visits;  // what rivals' visits have cost since the last look
};

// One process's access to the page. Not thread-safe.
class TurnPage {
 public:
  TurnPage(PageStore& store, std::uint32_t job, std::uint32_t process)
      : store_(store), job_(job), process_(process) {}

  Company look(Nanos now);
  // Takes, renews or, with no flags, leaves a seat. Fills in its names, lease and seal. Look first.
  // On a full page the process stays unseen.
  void sit(Seat seat, Nanos now);
  void ring(std::uint32_t job) {
    store(copy_.head.bell, static_cast<std::uint32_t>(mix(copy_.head.bell, process_)));
    store_.wake(job);
  }
  // The bell as of the last look: sleeping on this value misses no later ring.
  std::uint32_t bell() const { return copy_.head.bell; }

  // Tells the neighbours that the job is here, and returns whether it has to take turns: a fraction
  // always, a job with no limit beside a guarantee or another priority, and a whole GPU beside a
  // job with no limit. Call it at least every kAnnounceEvery.
  bool announce(Share share, Nanos now);
  static constexpr Nanos kAnnounceEvery = 100 * kMillisecond;

  std::uint32_t job() const { return job_; }

 private:
  // Sets a field of the copy, and the same bytes of the page.
  template <typename Field>
  void store(Field& field, Field value) {
    field = value;
    const auto bytes = std::as_bytes(std::span(&field, 1));
    store_.write(bytes.data() - reinterpret_cast<const std::byte*>(&copy_), bytes);
  }
  Seat* find_seat(Nanos now);
  void renew(Nanos& until, Nanos now);
  bool announce_priority(int priority, Nanos now);

  PageStore& store_;
  std::uint32_t job_;
  std::uint32_t process_;
  TurnPageLayout copy_{};
  Seat* seat_ = nullptr;
  struct Visitor {
    std::uint32_t process;
    Nanos visited;
  };
  std::array<Visitor, std::tuple_size_v<decltype(copy_.seats)>> visitors_{};  // as last seen
};

}  // namespace gpuslice::quota::pace
