// What the agent reports, which is also what `gpuslice ls --json` prints: add, but never rename.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "policy/gpu_state.h"
#include "slices/device.h"
#include "slices/slice.h"
#include "slices/slice_state.h"

namespace gpuslice {

// Written in JSON as a number of percent.
struct Percent {
  Compute compute = 0;
};

// Seconds since 1970.
using Timestamp = double;

struct ProgramStatus {
  pid_t pid = 0;  // as NVML lists it
  Bytes memory_used = 0;
  std::optional<std::string> user;  // both unknown for a process that the agent cannot see
  std::optional<std::string> command;
};

struct MpsStatus {
  std::string state;  // starting, running, stopping or failed
  std::string pipe_directory;
  std::optional<Bytes> memory_used;
  std::optional<std::string> problem;
};

struct GpuStatus {
  GpuUuid uuid;
  GpuIndex index;
  std::optional<int> minor;
  std::string name;
  Bytes memory_total = 0;
  Bytes memory_usable = 0;
  Bytes memory_granted = 0;
  Bytes memory_free = 0;  // what a new slice could have
  Bytes memory_unmanaged = 0;
  Percent compute_granted;
  std::optional<Percent> time_busy;
  bool healthy = true;
  std::optional<std::string> problem;
  std::optional<MpsStatus> mps;
  std::vector<ProgramStatus> unmanaged;
  std::optional<MigInstance> mig;
  std::optional<Bytes> memory_left_to_host;  // by an integrated GPU
  std::optional<std::string> drained;        // why it is out of service, and so takes no new jobs
  std::optional<std::string> compute_capability;  // These four are the Device's.
  std::optional<std::string> driver_version;
  std::optional<std::string> cuda_version;
  std::optional<std::string> pci_bus_id;
  std::optional<std::string> why_no_driver_cap;  // only if the configuration asks for one
};

inline std::optional<GpuUuid> parent_of(const GpuStatus& gpu) {
  return gpu.mig ? std::optional(gpu.mig->parent) : std::nullopt;
}

// Enough of each for policy/selection.h to find it by its names.
inline std::vector<GpuState> identities_of(const std::vector<GpuStatus>& gpus) {
  std::vector<GpuState> gpu_states;
  gpu_states.reserve(gpus.size());
  for (const GpuStatus& gpu : gpus) {
    gpu_states.push_back({.gpu = gpu.uuid, .index = gpu.index, .parent = parent_of(gpu)});
  }
  return gpu_states;
}

struct GrantStatus {
  GpuUuid uuid;
  GpuIndex index;  // -1 if the GPU is no longer there
  Bytes memory_limit = 0;
  Bytes memory_used = 0;
  Bytes memory_peak = 0;
  std::int64_t refusals = 0;
  std::optional<Percent> compute_limit;
  std::optional<Percent> compute_used;      // unknown under MPS, which has one figure for all
  std::optional<Percent> compute_in_force;  // what `compute_limit` comes to, as things stand
  double held_seconds = 0;  // for which launches have waited while the job had nothing on the GPU
  std::optional<Bytes> memory_refused;  // the last allocation that was
  std::optional<Bytes> memory_needed;   // the least cap under which that would have fitted
  double gpu_seconds = 0;               // these three as in UsageRow
  double used_gpu_seconds = 0;
  std::optional<double> busy_seconds;

  Milliseconds held() const { return Milliseconds(static_cast<std::int64_t>(held_seconds * 1e3)); }
  // Every paced job waits a little as it starts, which is not worth a column.
  bool was_held() const { return held_seconds >= 0.1; }
  // The share in force, if that is not the limit.
  std::optional<Compute> other_compute_in_force() const {
    const bool differs =
        compute_limit && compute_in_force && compute_in_force->compute != compute_limit->compute;
    return differs ? std::optional(compute_in_force->compute) : std::nullopt;
  }
};

struct SliceStatus {
  std::string name;
  std::string user;
  SliceState state = SliceState::kUnknown;
  Mode mode = Mode::kIsolated;
  std::string mode_reason;
  bool burst = false;
  int processes = 1;
  std::vector<pid_t> pids;
  std::string command;
  Timestamp started = 0;
  std::optional<Timestamp> ended;
  std::optional<std::string> lease;  // its key
  std::optional<std::string> fingerprint;
  Labels labels;
  std::vector<std::string> warnings;
  std::vector<GrantStatus> gpus;
  Priority priority = Priority::kNormal;
  bool suspendable = false;
  std::optional<double> suspend_idle_seconds;
  std::optional<double> idle_seconds;      // since its last GPU work; known only if suspendable
  std::optional<std::string> waiting_for;  // what keeps it from running, in words
  Bytes memory_on_host = 0;                // while it is suspended
  std::int64_t suspensions = 0;
  double suspended_seconds = 0;  // in all, during which it held no room
  std::optional<SliceId> id;     // These two are unknown for one that the first release ended.
  std::optional<uid_t> uid;
  std::optional<int> exit_status;      // as a shell reports it
  std::optional<double> seconds_left;  // of its user's run time or, once it is kept, of that
  std::optional<std::string> family;   // as in Slice
  std::optional<bool> stopped;         // true if the agent has stopped it, whatever its exit status

  bool has_failed() const { return exit_status.value_or(0) != 0; }
  bool ran_out_of_memory() const {
    return has_failed() && std::ranges::any_of(gpus, &GrantStatus::refusals);
  }
  std::vector<std::string> enforced_by;  // of "library", "mps", "driver" and "mig"

  bool has_been_held() const { return std::ranges::any_of(gpus, &GrantStatus::was_held); }
};

struct QueuedStatus {
  std::string name;
  std::string user;
  std::string wants;
  std::string reason;
  Timestamp since = 0;
  Priority priority = Priority::kNormal;
};

// What some jobs add up to. Of the first four, it has those that the jobs have in common.
struct UsageRow {
  std::optional<std::string> user;
  std::optional<std::string> name;
  std::optional<int> gpu;
  std::optional<GpuUuid> uuid;
  std::int64_t jobs = 0;
  std::int64_t failed = 0;
  std::int64_t out_of_memory = 0;      // those that failed after a refused allocation
  double gpu_seconds = 0;              // granted: a quarter of a GPU's memory for 8 s is 2
  double used_gpu_seconds = 0;         // the same, with each job's peak in place of its cap
  std::optional<double> busy_seconds;  // for which kernels ran, as far as that is known
  Bytes memory_peak = 0;
};

struct UsageReport {
  Timestamp since = 0;
  std::vector<UsageRow> rows;      // the largest first
  std::vector<std::string> notes;  // what the rows lack
};

struct Status {
  static constexpr std::size_t kQueueListed = 100;
  static constexpr const char* kWhyMissing =
      "it was lost, hung or hidden by a cgroup when the agent started; see 'gpuslice doctor'";

  std::vector<GpuStatus> gpus;
  std::vector<SliceStatus> slices;  // oldest first; ended ones come after the rest
  std::int64_t queued = 0;
  std::vector<QueuedStatus> queue;  // the oldest kQueueListed
  std::vector<int> missing_gpus;    // NVML's indices of those that are not in `gpus`
  std::vector<UsageRow> users;      // since the agent started; `jobs` counts those that have ended

  // As a command takes it: USER/NAME if another user has a slice of that name.
  std::string unique_name(const SliceStatus& slice) const {
    const bool is_shared = std::ranges::any_of(slices, [&](const SliceStatus& other) {
      return other.name == slice.name && other.user != slice.user;
    });
    return is_shared ? slice.user + "/" + slice.name : slice.name;
  }
};

}  // namespace gpuslice
