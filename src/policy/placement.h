// Chooses the GPUs and the mode for a demand.
#pragma once

#include <span>
#include <variant>

#include "base/error.h"
#include "policy/gpu_state.h"

namespace gpuslice {

struct Plan {
  Mode mode = Mode::kIsolated;
  std::string mode_reason;
  std::vector<Grant> grants;
  bool whole = false;
  bool available_now = true;  // false while some of the room is still draining
};

struct Refusal {
  Error error;
  bool may_pass;  // waiting could help
};

using Placement = std::variant<Plan, Refusal>;

// Best fit: of the GPUs with room, those that are left fullest, unless the demand spreads. Before
// that it avoids starving a job and mixing modes on a GPU, and keeps to the preferred mode. Each
// grant lies on one GPU.
Placement place(const Demand& demand, std::span<const GpuState> gpu_states, const Policy& policy);

// Enters a plan in the GPUs' states, so that the next placement allows for it.
void move_in(const Plan& plan, Ticket ticket, Tenant tenant, std::span<GpuState> gpu_states);

}  // namespace gpuslice
