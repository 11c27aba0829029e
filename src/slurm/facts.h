// What Slurm says about a job. Only this file reads Slurm's variables: the rest works on JobFacts.
#pragma once

#include <optional>
#include <string>

#include "base/spawn.h"
#include "slurm/steps.h"

namespace gpuslice::slurm {

struct JobFacts {
  JobId id = 0;
  int restarts = 0;
  std::optional<std::string> node;
  std::optional<Credentials> user;
  std::string gpus;                       // a list of UUIDs, or of Slurm's IDs
  std::optional<std::string> percentage;  // of MPS, as it is written

  // These are known only for a task. They come from its environment, so its user can set them.
  bool step_has_gpu = false;  // not so with --gres=none
  // A job with whole GPUs can seem to have one too, by variables from its user or its submitter.
  bool seems_to_have_share = false;
  int tasks = 1;  // of the step, on this node
};

// Whether the environment of a Prolog or an Epilog names any GPU that gpuslice could serve.
bool has_gpus();
// This node's name, as Slurm has it.
std::optional<std::string> node_name();

// From the environment of a Prolog or an Epilog, and of a TaskProlog. Both throw Error(kInvalid) if
// it names no job.
JobFacts facts_of_job();
JobFacts facts_of_task();

}  // namespace gpuslice::slurm
