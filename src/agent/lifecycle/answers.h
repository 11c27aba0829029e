// What a job's processes have answered to its order to halt, leave or run, as last read.
#pragma once

#include "agent/lifecycle/running_slice.h"

namespace gpuslice {

// A process may be in cuInit when the order comes, and has no thread to hear it until then.
inline constexpr Milliseconds kTimeToHear = 10s;

template <typename Predicate>
const ledger::ProcessUsage* any_process(const RunningSlice& running, const Predicate& matches) {
  const auto found = std::ranges::find_if(running.attached(), matches);
  return found != running.attached().end() ? &*found : nullptr;
}

inline bool has_memory(const ledger::ProcessUsage& process) {
  return process.memory != decltype(process.memory){};
}

// One that is not done with the order in force, which is to halt or to leave. A process that is
// away need not answer: it says that it is returning before it looks at the order a last time.
inline const ledger::ProcessUsage* laggard_of(const RunningSlice& running) {
  return any_process(running, [&](const ledger::ProcessUsage& process) {
    const ledger::Answer& answer = process.answer;
    return answer.stance != ledger::Stance::kAway &&
           (answer.order != running.order() || answer.is_final == 0);
  });
}

// One that is away and has not heard the order in force, as when it has been stopped by a signal.
inline const ledger::ProcessUsage* unheeding_process_of(const RunningSlice& running) {
  return any_process(running, [&](const ledger::ProcessUsage& process) {
    return process.answer.stance == ledger::Stance::kAway &&
           process.answer.order != running.order() && has_memory(process);
  });
}

inline const ledger::ProcessUsage* failed_process_of(const RunningSlice& running) {
  return any_process(running, [&](const ledger::ProcessUsage& process) {
    return process.answer.order == running.order() && process.answer.error != 0;
  });
}

inline bool must_be_restored(const ledger::ProcessUsage& process) {
  const ledger::Stance stance = process.answer.stance;
  return has_memory(process) &&
         (stance == ledger::Stance::kLeaving || stance == ledger::Stance::kAway ||
          stance == ledger::Stance::kReturning);
}

inline Bytes memory_to_copy(const RunningSlice& running) {
  Bytes sum = 0;
  for (const ledger::ProcessUsage& process : running.attached()) {
    if (process.answer.stance == ledger::Stance::kAway) continue;
    for (const std::uint64_t bytes : process.memory) sum += static_cast<Bytes>(bytes);
  }
  return sum;
}

}  // namespace gpuslice
