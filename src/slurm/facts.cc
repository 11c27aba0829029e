#include "slurm/facts.h"

#include "base/error.h"
#include "base/gpu_uuid.h"
#include "base/text.h"

namespace gpuslice::slurm {
namespace {

template <typename Integer = int>
std::optional<Integer> number(const char* name) {
  return parse_integer<Integer>(variable(name).value_or(""));
}

JobId job_in_environment() {
  if (const auto id = number<JobId>("SLURM_JOB_ID")) return *id;
  throw Error(Code::kInvalid, "SLURM_JOB_ID is not set to a number",
              "this program is for slurmd to run");
}

// UUIDs where Slurm knows them, and otherwise its IDs. A Prolog that runs in the job's cgroup may
// have a renumbered CUDA_VISIBLE_DEVICES, but SLURM_JOB_GPUS is never renumbered.
std::string device_list() {
  std::string visible = variable("CUDA_VISIBLE_DEVICES").value_or("");
  if (GpuUuid::has_prefix(visible)) return visible;
  return variable("SLURM_JOB_GPUS").value_or(visible);
}

JobFacts facts_of(JobId id) {
  const auto uid = number<uid_t>("SLURM_JOB_UID");
  const auto gid = number<gid_t>("SLURM_JOB_GID");
  return {.id = id,
          .restarts = number("SLURM_JOB_RESTART_COUNT").value_or(0),
          .node = node_name(),
          .user = uid && gid ? std::optional(Credentials{*uid, *gid}) : std::nullopt,
          .gpus = device_list(),
          .percentage = variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")};
}

}  // namespace

bool has_gpus() { return !device_list().empty(); }

std::optional<std::string> node_name() { return variable("SLURMD_NODENAME"); }

JobFacts facts_of_job() { return facts_of(job_in_environment()); }

JobFacts facts_of_task() {
  // In a heterogeneous step, SLURM_JOB_ID is that of the job's first part.
  const std::optional<JobId> parents = job_of_parent();
  JobFacts job = facts_of(parents ? *parents : job_in_environment());
  const bool sees_gpus = variable("CUDA_VISIBLE_DEVICES").has_value();
  job.step_has_gpu =
      sees_gpus || number("SLURM_GPUS_ON_NODE") > 0 || number("SLURM_SHARDS_ON_NODE") > 0;
  job.seems_to_have_share = sees_gpus && variable("SLURM_GPUS_ON_NODE") &&
                            (job.percentage || variable("SLURM_SHARDS_ON_NODE"));
  // The SPANK plugin asks before Slurm has listed the tasks, and gives their count.
  const auto listed = static_cast<int>(split(variable("SLURM_GTIDS").value_or("0"), ',').size());
  job.tasks = std::max(1, number("GPUSLICE_STEP_TASKS").value_or(listed));
  return job;
}

}  // namespace gpuslice::slurm
