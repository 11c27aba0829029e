// Prolog and Epilog.
#include <sys/stat.h>

#include "base/log.h"
#include "base/text.h"
#include "slurm/allocation.h"
#include "slurm/hooks.h"
#include "slurm/leases.h"
#include "slurm/scontrol.h"

namespace gpuslice::slurm {
namespace {

// Long enough for the agent to replace a wedged MPS, or to try a GPU again after an Xid error.
constexpr Milliseconds kTimeout = 15s;
// From a job's Prolog to its first step.
constexpr Milliseconds kTimeToStart = 5s;
constexpr const char* kRestartsLabel = "slurm_restarts";

struct Hook {
  Hook(const std::string& name, JobFacts facts)
      : job(std::move(facts)),
        node(find_slurm_conf(), job.node),
        // Slurm drains the node if a hook overruns, and gives no cause. So we give up first.
        timeout(std::min(kTimeout, node.timeout(name).value_or(1h) / 4)),
        leases(StateDirectory::for_system(), timeout) {}

  const JobFacts job;
  const Node node;
  const Milliseconds timeout;
  const Leases leases;
};

// Whether the next job would meet it too.
bool is_node_fault(const Error& error) {
  constexpr Code kFaults[] = {Code::kGpuFault, Code::kNoDriver, Code::kUnavailable,
                              Code::kTimeout,  Code::kSystem,   Code::kDenied};
  return std::ranges::count(kFaults, error.code()) != 0;
}

int drain_for(const Error& fault) {
  const std::string reason = "gpuslice: " + fault.cause();
  log("draining this node: {}", fault.what());
  try {
    if (const auto node = node_name()) drain(*node, reason);
  } catch (const Error& error) {
    log("{}", error.what());
  }
  return 1;
}

// Runs work that concerns other jobs' leases. If it fails, this job can still go ahead.
template <typename Work>
void tidy(Work work) {
  try {
    work();
  } catch (const Error& error) {
    log("cannot reclaim the slices of jobs that have ended: {}", error.what());
  }
}

void reclaim(const Hook& hook, const Status& status, Milliseconds grace) {
  tidy([&] { hook.leases.reclaim(status, hook.node, grace); });
}

// One slurm.conf serves the whole cluster, which may have nodes with GPUs of another make.
bool does_without_agent(const Hook& hook) {
  return !hook.node.shares_gpus() &&
         access(StateDirectory::for_system().socket().c_str(), F_OK) != 0;
}

Request make_request(const Hook& hook, const Status& status) {
  const Allocation allocation =
      find_allocation(hook.job, hook.node, status.gpus, Deadline(hook.timeout));
  if (!hook.job.user) {
    throw Error(Code::kInvalid, "SLURM_JOB_UID or SLURM_JOB_GID is not set to a number",
                "this program is for slurmd to run");
  }
  return {.key = lease_key(hook.job.id),
          .name = lease_key(hook.job.id),
          .command = fmt::format("Slurm job {}: {}", hook.job.id, allocation.gres),
          .demand = allocation.demand,
          .wait = hook.timeout,
          .lease = Lease{.uid = hook.job.user->uid,
                         .gid = hook.job.user->gid,
                         .enforced = allocation.demand.share.has_value()},
          .labels = {{"slurm_job", std::to_string(hook.job.id)},
                     {kRestartsLabel, std::to_string(hook.job.restarts)}}};
}

// Says which GPU it is in the words that an administrator would look for.
void require_healthy(const Status& status, const std::vector<std::string>& uuids) {
  for (const GpuStatus& gpu : status.gpus) {
    if (gpu.healthy || std::ranges::count(uuids, gpu.uuid.text) == 0) continue;
    throw Error(Code::kGpuFault, fmt::format("GPU {} ({}): {}", gpu.index, gpu.uuid.text,
                                             gpu.problem.value_or("it is unhealthy")));
  }
}

// Slurm takes a GPU for free once its job has ended. If a process of that job will not leave, every
// job that Slurm sends there would fail in turn, so that is a fault of the node.
void require_no_leftovers(const Hook& hook, const std::vector<std::string>& uuids) {
  const std::vector<SliceStatus> slices = hook.leases.leftovers(uuids);
  if (slices.empty()) return;
  const SliceStatus& slice = slices.front();
  throw Error(Code::kGpuFault,
              fmt::format("{} has ended, but its process {} will not leave GPU {}", slice.name,
                          slice.pids.front(), slice.gpus.front().index));
}

void grant(const Hook& hook) {
  if (does_without_agent(hook)) return;
  const Status status = hook.leases.status();
  const Request request = make_request(hook, status);
  tidy([&] { hook.leases.forget_displaced(request, hook.node); });
  reclaim(hook, status, kTimeToStart);
  hook.leases.note_grant(hook.job.id, request);
  Request at_once = request;
  at_once.wait.reset();
  try {
    hook.leases.acquire(at_once);
    return;
  } catch (const Error& error) {
    if (error.code() != Code::kNoCapacity && error.code() != Code::kGpuFault) throw;
  }
  // Slurm says that there is room, so whatever is in the way should be on its way out.
  reclaim(hook, hook.leases.status(), 0ms);
  hook.leases.stop_leftovers(request.demand.gpus);
  try {
    hook.leases.acquire(request);
  } catch (const Error& error) {
    require_healthy(hook.leases.status(), request.demand.gpus);
    require_no_leftovers(hook, request.demand.gpus);
    throw Error(error.code(), error.cause(), "'gpuslice ls' on the node shows what is there");
  }
}

std::optional<Request> granted(const Hook& hook) {
  try {
    return hook.leases.decision(hook.job.id);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// A job that is requeued keeps its ID, and an Epilog can come late or twice.
bool is_of_an_earlier_run(const Hook& hook, const Request& request) {
  const auto label = request.labels.find(kRestartsLabel);
  if (label != request.labels.end() && parse_integer<int>(label->second) > hook.job.restarts) {
    return true;
  }
  const std::string spool = hook.node.spool_directory();
  return access(spool.c_str(), F_OK) == 0 &&
         activity_of(hook.job.id, spool, hook.node.name()) == Activity::kStep;
}

void clear_up(const Hook& hook) {
  const std::optional<Request> request = granted(hook);
  if (request && is_of_an_earlier_run(hook, *request)) return;
  // Any later hook reclaims a lease that has no note. So the note goes first, in case we die here.
  hook.leases.forget(hook.job.id);
  if (does_without_agent(hook)) return;
  // A release sets the agent to checking MPS, so the GPUs' health is read before it.
  Status status = hook.leases.status();
  hook.leases.release(hook.job.id);
  std::erase_if(status.slices,
                [&](const SliceStatus& slice) { return slice.lease == lease_key(hook.job.id); });
  reclaim(hook, status, kTimeToStart);
  if (!request) return;
  // If this job has broken its GPU, the node is drained now, before another job is sent to it.
  for (const Deadline deadline(hook.timeout);; status = hook.leases.status()) {
    try {
      return require_healthy(status, request->demand.gpus);
    } catch (const Error&) {
      if (deadline.passed()) throw;
    }
    poll(nullptr, 0, 200);
  }
}

}  // namespace

int prolog() {
  if (!has_gpus()) return 0;
  umask(022);
  try {
    const Hook hook("Prolog", facts_of_job());
    try {
      grant(hook);
    } catch (const Error& error) {
      if (is_node_fault(error)) throw;
      log("job {} is refused: {}", hook.job.id, error.what());
      hook.leases.note_refusal(hook.job.id, error);
    }
    return 0;
  } catch (const Error& error) {
    return drain_for(error);
  }
}

int epilog() {
  if (!has_gpus()) return 0;
  try {
    clear_up(Hook("Epilog", facts_of_job()));
  } catch (const Error& error) {
    if (error.code() == Code::kGpuFault) return drain_for(error);
    log("{}", error.what());
  }
  return 0;
}

}  // namespace gpuslice::slurm
