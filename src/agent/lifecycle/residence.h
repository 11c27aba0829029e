// What the agent has seen of a suspendable job's stay on its GPUs. None of it is stored: the next
// agent learns the idle time from the ledger again, and starts the job's turn afresh.
#pragma once

#include <span>

#include "agent/loop.h"
#include "ledger/agent_side.h"
#include "policy/eviction.h"

namespace gpuslice {

class Residence {
 public:
  explicit Residence(Moment now) : arrived_at_(now), observed_at_(now) {}

  // With each reading of the ledger.
  void observe(const ledger::Usage& usage, std::span<const ledger::ProcessUsage> processes,
               Moment now) {
    for (const ledger::ProcessUsage& process : processes) {
      worked_at_ = std::max(worked_at_, now - Milliseconds(process.idle_ms));
    }
    // A process that has ended cannot say when it last worked, and may never have been seen.
    std::uint64_t turnover = 0;
    for (const ledger::GpuUsage& gpu : usage.gpus) turnover += gpu.turnover;
    const bool is_first = worked_at_ == Moment();
    const bool is_unexplained =
        turnover != turnover_.value_or(turnover) && worked_at_ < observed_at_;
    if (is_first || is_unexplained || processes.size() < process_count_) worked_at_ = now;
    turnover_ = turnover;
    process_count_ = processes.size();
    observed_at_ = now;
  }

  void note_left(Moment now) {
    left_at_ = now;
    setback_.clear();
    respite_ = {};
  }
  // It has been given room again, after the slice `newest`.
  void note_admitted(Moment now, SliceId newest) {
    away_ = std::chrono::floor<Milliseconds>(now - left_at_);
    returned_ = newest;
  }
  // `trip` is how long the driver took to move it out and in.
  void note_back(Moment now, Milliseconds trip) {
    worked_at_ = arrived_at_ = now;
    trip_ = trip;
    const Milliseconds worthwhile = kTurnOverTrip * trip;
    caution_ = away_ < worthwhile ? backed_off(caution_, worthwhile) : 0ms;
  }
  // A suspension has failed, and another soon would only stall the job again.
  void note_setback(Moment now, std::string why) {
    respite_ = backed_off(respite_, kFirstRespite);
    spared_until_ = now + respite_;
    setback_ = std::move(why);
  }

  const std::string& setback() const { return setback_; }  // of its last suspension, if that failed
  Milliseconds caution() const { return caution_; }        // as in Tenant::Suspending
  SliceId returned() const { return returned_; }
  Milliseconds idle_time(Moment now) const {
    return std::chrono::floor<Milliseconds>(now - std::min(now, worked_at()));
  }
  // When it may be suspended for idleness, if it does no more work. It stays for at least as long
  // as its last trip took, so that two jobs cannot keep a GPU busy with nothing but their moves.
  Moment idle_at(Milliseconds threshold) const {
    const auto bounded = std::min<Milliseconds>(threshold, std::chrono::years(100));
    return std::max(worked_at() + bounded, trip_ > 0ms ? arrived_at_ + trip_ : Moment());
  }
  bool has_had_its_turn(Bytes memory, Moment now) const {
    return now - arrived_at_ >= std::max(turn_length(memory), kTurnOverTrip * trip_);
  }
  bool is_spared(Moment now) const { return now < spared_until_; }

 private:
  static constexpr Milliseconds kFirstRespite = 30s;
  static constexpr Milliseconds kLongestBackOff = 10min;
  static constexpr int kTurnOverTrip = 4;

  static Milliseconds backed_off(Milliseconds last, Milliseconds first) {
    return std::min(std::max(2 * last, first), kLongestBackOff);
  }
  Moment worked_at() const { return worked_at_ == Moment() ? arrived_at_ : worked_at_; }

  Moment arrived_at_;
  Moment observed_at_;
  Moment worked_at_;
  Moment spared_until_;
  Moment left_at_;
  Milliseconds away_{};
  Milliseconds trip_{};
  Milliseconds caution_{};
  Milliseconds respite_{};
  std::string setback_;
  SliceId returned_ = 0;
  std::optional<std::uint64_t> turnover_;
  std::size_t process_count_ = 0;
};

}  // namespace gpuslice
