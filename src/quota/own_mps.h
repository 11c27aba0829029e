// An MPS daemon that a job starts for itself, as the wrappers of many HPC codes do.
//
// A job with whole GPUs may use one. In any other slice its processes never attach to it, and the
// job is told so. No job attaches to another job's daemon, or changes one that serves other jobs.
#pragma once

#include "ledger/terms.h"
#include "quota/environment.h"

namespace gpuslice::quota {

// The slice's GPUs that this process's CUDA_VISIBLE_DEVICES means. MPS numbers a daemon's GPUs
// afresh, so under the job's own daemon the variable is read against those.
Selection select_own_gpus(const ledger::Terms& terms);

// The pipe directory to give the driver, or null to leave it to the process's own variable. Says so
// on stderr if this process names a daemon that it will not be a client of. One thread at a time.
const char* choose_pipe_directory(const ledger::Terms& terms);

}  // namespace gpuslice::quota
