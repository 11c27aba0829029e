// What calls cost the calling thread on a real driver. They cost that here with call_costs=real.
#pragma once

#include "cuda/process.h"

namespace sim::cuda {

// docs/internals/simulator.md says where each was measured.
namespace cost {
constexpr Nanos kInit = 500 * kMillisecond;
constexpr Nanos kLaunch = 3500;
constexpr Nanos kEventCreate = 800;
constexpr Nanos kTimedRecord = 2500;
constexpr Nanos kUntimedRecord = 250;
constexpr Nanos kQuery = 1000;
constexpr Nanos kElapsedTime = 1000;

struct Move {
  Nanos fixed, per_gib;
};
constexpr Move kCheckpoint{130 * kMillisecond, 340 * kMillisecond};
constexpr Move kRestore{150 * kMillisecond, 190 * kMillisecond};
}  // namespace cost

inline bool costs_are_real(const Machine& machine) { return machine.get(Knob::call_costs) != 0; }

// Keeps the processor busy, as the driver does. Only for use inside `call`.
inline void spend(Nanos cost) {
  if (!costs_are_real(process().machine)) return;
  for (const Nanos end = now() + cost; now() < end;) {
  }
}

}  // namespace sim::cuda
