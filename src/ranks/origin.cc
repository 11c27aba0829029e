#include "ranks/origin.h"

#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/process.h"
#include "base/text.h"

namespace gpuslice::ranks {
namespace {

// Of torchrun and its kin, Open MPI, MPICH and Intel MPI, MVAPICH, and srun. A launcher that runs
// under another comes before it.
constexpr std::array kRankVariables{"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                                    "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"};

const char* rank_variable() {
  const auto found = std::ranges::find_if(
      kRankVariables, [](const char* name) { return variable(name).has_value(); });
  return found != kRankVariables.end() ? *found : nullptr;
}

// A batch script's SLURM_LOCALID is inherited by all that it starts, and numbers no rank.
bool is_numbered(const Environment& environment) {
  return std::any_of(kRankVariables.begin(), kRankVariables.end() - 1,
                     [&](const char* name) { return !environment.get(name).value_or("").empty(); });
}

// A wrapper script between a launcher and its rank was given a number too. It may pass that on
// under another name, and a launcher may have inherited one that equals a single rank's. So neither
// name nor value is compared, and all ranks come to the same process.
Process past_wrappers(Process ancestor) {
  while (is_numbered(ancestor.environment())) {
    const auto parent = parent_of(ancestor);
    if (!parent) break;
    ancestor = *parent;
  }
  return ancestor;
}

// An interactive shell gives each of its jobs a process group, and init's children are strangers.
bool starts_separate_jobs(const Process& parent) {
  return getpgid(parent.pid) != getpgrp() && (parent.pid == 1 || getsid(parent.pid) == getsid(0));
}

std::string describe(const Process& process) {
  return fmt::format("process {} of {}", process.pid, process.start_time);
}

}  // namespace

std::string job_identity() {
  const auto job = variable("SLURM_JOB_ID");
  const auto step = variable("SLURM_STEP_ID");
  if (job && step) return fmt::format("step {}.{}", *job, *step);

  const Process self = Process::self();
  const auto parent = parent_of(self);
  if (!parent) return describe(self);  // It was started from outside this PID namespace.
  if (is_numbered(Environment::current())) return describe(past_wrappers(*parent));
  if (starts_separate_jobs(*parent)) {
    return fmt::format("group {} under {}", getpgrp(), describe(*parent));
  }
  return describe(*parent);
}

std::optional<int> local_rank() {
  const char* name = rank_variable();
  if (name == nullptr) return std::nullopt;
  const std::string text = variable(name).value_or("");
  const auto rank = parse_integer<int>(trim(text));
  if (rank && *rank >= 0) return rank;
  throw Error(Code::kInvalid, fmt::format("{}={} is not a rank", name, text),
              "set it to a whole number from 0");
}

}  // namespace gpuslice::ranks
