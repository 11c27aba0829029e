#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/gpu_uuid.h"
#include "slices/request.h"

namespace gpuslice {

// The time of the grant, in microseconds since 1970. Never repeats, so a process that outlives its
// slice cannot wander into a later one.
using SliceId = std::int64_t;

inline constexpr Compute kLeastMpsCompute = kWholeGpu / 100;  // MPS counts in whole percent.

struct Grant {
  GpuUuid gpu;
  Bytes memory = 0;
  Compute compute = 0;  // 0: no limit and no guarantee
};

inline std::vector<GpuUuid> sorted_gpus(const std::vector<Grant>& grants) {
  std::vector<GpuUuid> gpus;
  gpus.reserve(grants.size());
  for (const Grant& grant : grants) gpus.push_back(grant.gpu);
  std::sort(gpus.begin(), gpus.end());
  return gpus;
}

// The cgroup on which the driver has been, or is about to be, asked to keep the slice's cap.
struct CappedCgroup {
  std::string directory;
  std::string origin;   // where the job was, if the agent made this cgroup for it
  bool proven = false;  // The cap was read back before the job began.
};

// One job's grant. This is the agent's record, and the truth; the ledger holds a copy for the job.
struct Slice {
  SliceId id = 0;
  std::string key;
  std::string name;
  std::string command;
  uid_t uid = 0;
  gid_t gid = 0;
  std::optional<Process> leader;  // the slice's job has ended when this has
  std::optional<Lease> lease;
  bool released = false;  // the lease has been given back
  Labels labels;

  std::vector<Grant> grants;  // in the order in which the job numbers its GPUs
  bool whole = false;
  Mode mode = Mode::kIsolated;
  std::string mode_reason;
  int processes = 1;
  bool burst = false;
  Priority priority = Priority::kNormal;
  bool suspendable = false;
  std::optional<Milliseconds> suspend_idle;  // only if it is suspendable
  std::optional<Milliseconds> keep;          // as the request had it
  std::optional<Milliseconds> run_time;      // its user's limit, at which it is stopped
  std::optional<std::string> family;         // its name without a number that was made up for it

  std::string directory;
  std::string mps_pipe_directory;  // overlap only
  int launch_percentage = 0;       // thread_percentage() when the job started
  std::string fingerprint;         // of the configuration under which it was granted
  std::string incident;            // the last fault that reached the job

  // MPS cannot take SMs from a running process, so after a cut these still have the earlier share.
  Compute earlier_compute = 0;
  std::vector<pid_t> earlier_processes;

  bool is_a_containers = false;  // see Container

  // Its device draws on memory that is not all its own, so even a whole one needs its cap.
  bool shares_memory = false;
  std::optional<CappedCgroup> cgroup;

  // What ends it: its job's first process, or else the release of its key.
  bool ends_with_its_command() const { return !lease; }
  // Who answers for it: a scheduler, or else its user, under the limits on users.
  bool is_a_schedulers() const { return lease.has_value(); }
  // Whether it is limited, or only booked and counted.
  bool enforced() const { return !lease || lease->enforced; }
  bool any_user() const { return is_a_containers || (lease && lease->any_user); }

  // It has no neighbours and no limit to keep to, so its job is left as it would be without a
  // slice.
  bool is_unshared() const {
    return whole && !shares_memory && std::ranges::all_of(grants, [](const Grant& grant) {
             return grant.compute == 0 || grant.compute == kWholeGpu;
           });
  }

  // What MPS gives each of the job's processes; 0 for no limit.
  int thread_percentage() const {
    const Compute compute = grants.front().compute;
    if (mode != Mode::kOverlap || compute == 0 || !enforced()) return 0;
    return std::max(1, compute / processes / kLeastMpsCompute);
  }
};

}  // namespace gpuslice
