// Slurm's three hooks. Each reads its job from the environment, and returns the exit status.
#pragma once

namespace gpuslice::slurm {

// As root. Any status but 0 drains the node, so a problem with one job is left for TaskProlog to
// tell. For a fault of the node's they drain it themselves first, to give it a reason.
int prolog();
int epilog();

// As the job's user, with the user's environment. Any status but 0 fails the task.
int task_prolog();
// The same for a whole step, on behalf of the SPANK plugin, which gives the step's variables on
// stdin.
int step_prolog();

}  // namespace gpuslice::slurm
