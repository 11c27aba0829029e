#pragma once

#include <span>

#include "agent/lifecycle/running_slices.h"
#include "policy/gpu_state.h"
#include "protocol/messages.h"

namespace gpuslice {

// Changes a running slice, and says what took effect. Gives nothing, and changes nothing, while the
// memory that it needs is still draining. Throws if there is no room. The rooms must be as a pass
// over the requests has left them, with what is kept for those.
std::optional<std::vector<std::string>> resize(RunningSlice& job, const protocol::Resize& change,
                                               std::span<const GpuState> gpu_states,
                                               const Config& config, const RunningSlices& jobs);

}  // namespace gpuslice
