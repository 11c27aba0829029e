// An MPS daemon that a job starts for itself, as the wrappers of many HPC codes do.
//
// A job with whole GPUs may use one. In any other slice its processes never attach to it, and the
// job is told so.
#pragma once

#include "ledger/terms.h"
#include "quota/environment.h"

namespace gpuslice::quota {

// The slice's GPUs that this process's CUDA_VISIBLE_DEVICES means. MPS numbers a daemon's GPUs
// afresh, so under the job's own daemon the variable is read against those.
Selection select_own_gpus(const ledger::Terms& terms);

// Says so on stderr if this process names a daemon that it will not be a client of.
void warn_of_unused_daemon(const ledger::Terms& terms);

}  // namespace gpuslice::quota
