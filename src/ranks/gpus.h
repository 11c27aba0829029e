// What a rank needs to know about GPUs. Child processes do the asking, so that neither CUDA nor
// NVML starts in the caller, and a driver that hangs cannot hang it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/environment.h"
#include "policy/gpu_state.h"

namespace gpuslice::ranks {

// The hidden subcommand of `gpuslice` that prints "UUID INDEX CAPABILITY" for each GPU.
inline constexpr const char* kSurveyCommand = "survey-for-ranks";

// Whether this process has called cuInit, which fixes its MPS daemon and its GPUs for good.
bool cuda_has_started();

// How many GPUs CUDA shows this process, or would if it started now.
int device_count();

class Gpus {
 public:
  Gpus();  // Throws Error(kNoDriver).

  // The UUIDs of the GPUs that `ids` names (as --gpu does), or with no ids, of all that a process
  // with this environment could use without MPS. Throws unless there is one.
  std::vector<std::string> select(Environment environment,
                                  const std::vector<std::string>& ids = {}) const;

  // Throws Error(kMps) if one of them is older than Volta.
  void require_capable(const std::vector<std::string>& uuids) const;

 private:
  std::vector<GpuState> gpu_states_;
  std::vector<int> capabilities_;
};

}  // namespace gpuslice::ranks
