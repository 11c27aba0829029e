// The engine chooses a container's GPUs, so its slice has to be on those.
#pragma once

#include "client/client.h"

namespace gpuslice::containers {

inline constexpr const char* kNvidiasVariable = "NVIDIA_VISIBLE_DEVICES";

// The UUIDs of the GPUs that are in `list`, as that variable has them, and have one of `minors`.
// A MIG instance must then have its own among `nodes` too. Nothing if neither narrows the choice.
// Otherwise it asks the agent.
std::optional<std::vector<std::string>> given_gpus(std::string_view list,
                                                   const std::vector<int>& minors,
                                                   const std::vector<std::string>& nodes,
                                                   const Client& client);

}  // namespace gpuslice::containers
