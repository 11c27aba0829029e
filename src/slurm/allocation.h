// What Slurm has given a job on this node, from sources that its user cannot set.
#pragma once

#include "slices/request.h"
#include "slurm/steps.h"
#include "slurm_conf/node.h"

namespace gpuslice::slurm {

inline constexpr const char* kPercentageVariable = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";

// A number that Slurm always gives a hook. Throws Error(kInvalid) if it has not.
std::uint32_t slurm_number(const char* name);

// Whether the environment of a Prolog or an Epilog names any GPU that gpuslice could serve.
bool has_gpus();

struct Allocation {
  Demand demand;     // with no share, its GPUs are the job's own
  std::string gres;  // for people to read
};

// For a Prolog. `present` is what the agent has. Throws Error(kGpuFault) if Slurm has given out a
// GPU that is not among those.
Allocation find_allocation(JobId job, const Node& node, std::span<const GpuStatus> present,
                           Deadline deadline);

}  // namespace gpuslice::slurm
