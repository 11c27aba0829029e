// What started this process, which decides whose MPS daemon it belongs with.
#pragma once

#include <optional>
#include <string>

namespace gpuslice::ranks {

// The same text in every rank of one Slurm step, or else of one launcher, and in no other process.
std::string job_identity();

// What the launcher says this process's rank on this machine is.
std::optional<int> local_rank();

}  // namespace gpuslice::ranks
