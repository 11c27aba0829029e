// What Slurm has given a job on this node, from sources that its user cannot set.
#pragma once

#include "slices/request.h"
#include "slurm/facts.h"
#include "slurm_conf/node.h"

namespace gpuslice::slurm {

struct Allocation {
  Demand demand;     // with no share, its GPUs are the job's own
  std::string gres;  // for people to read
};

// For a Prolog. `present` is what the agent has. Throws Error(kGpuFault) if Slurm has given out a
// GPU that is not among those.
Allocation find_allocation(const JobFacts& job, const Node& node,
                           std::span<const GpuStatus> present, Deadline deadline);

}  // namespace gpuslice::slurm
