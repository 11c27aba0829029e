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

  // It has been given room again, after the slice `newest`.
  void note_admitted(SliceId newest) { returned_ = newest; }
  // `trip` is how long the driver took to move it out and in.
  void note_back(Moment now, Milliseconds trip) {
    worked_at_ = arrived_at_ = now;
    trip_ = trip;
  }
  // A suspension has failed, and another soon would only stall the job again.
  void spare(Moment now) { spared_until_ = now + kRespite; }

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
  static constexpr Milliseconds kRespite = 30s;
  static constexpr int kTurnOverTrip = 4;

  Moment worked_at() const { return worked_at_ == Moment() ? arrived_at_ : worked_at_; }

  Moment arrived_at_;
  Moment observed_at_;
  Moment worked_at_;
  Moment spared_until_;
  Milliseconds trip_{};
  SliceId returned_ = 0;
  std::optional<std::uint64_t> turnover_;
  std::size_t process_count_ = 0;
};

}  // namespace gpuslice
