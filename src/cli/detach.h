// `gpuslice run --detach`. A process stays beside the job, as its parent, to keep its log.
#pragma once

#include <functional>

#include "cli/job_log.h"

namespace gpuslice::cli {

// Calls `become_job` in a process that has a session of its own, no input, and its output in the
// log. If that returns, its result is the exit status. It is given one end of a pipe, which closes
// at exec, and the result is the other. `callers_own` is closed in the new processes.
Fd detach(Fd& callers_own, const std::function<int(Fd report, const JobLog& log)>& become_job);

}  // namespace gpuslice::cli
