// A real CUDA client, in a process of its own: `gpusliced probe`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/spawn.h"
#include "policy/gpu_state.h"

namespace gpuslice {

// Makes a context on each GPU, through the MPS daemon at `pipe_directory` if one is given. Blocks
// for as long as a cold start can take, and throws what went wrong.
void run_probe(const std::vector<GpuUuid>& gpus, const std::optional<std::string>& pipe_directory,
               const std::optional<Credentials>& account);

// A probe takes memory and a client slot, which must not come out of any running job's slice.
bool has_room_for_probe(const GpuState& gpu_state);
// Memory is still draining, and a probe or an MPS server would take a running job's in its place.
bool is_too_soon_for_probe(const GpuState& gpu_state);

// The GPU's size as CUDA has it, for when NVML does not say. Blocks and throws as run_probe does.
Bytes probe_size(const GpuUuid& gpu);

// The other end. Prints the UUID of each GPU that CUDA shows, or else its size.
int probe_main(bool make_contexts, bool print_sizes);

}  // namespace gpuslice
