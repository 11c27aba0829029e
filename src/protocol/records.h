// What the agent keeps on disk, so that the next one can adopt it. Each is versioned JSON, and
// every later release must read it: add fields with defaults, and never change a meaning.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "policy/reservations.h"
#include "protocol/messages.h"
#include "protocol/status.h"
#include "slices/slice.h"

namespace gpuslice::protocol {

// From the decision to suspend a job until it runs again.
struct Suspension {
  SliceState state = SliceState::kSuspending;  // then kSuspended, then kResuming
  bool until_resumed = false;  // A person asked for it, so the job does not come back by itself.
  Timestamp since = 0;         // when it entered this state
};

// An agent that knows nothing of suspending would take a suspended job for a running one, and
// never bring it back. So a record that has a suspension is of this version, which it leaves alone.
inline constexpr int kSuspendedRecordVersion = 2;

// What a slice has cost so far. Its fields mean what they do in UsageRow.
struct Meter {
  struct Gpu {
    double gpu_seconds = 0;
    double used_gpu_seconds = 0;
    std::optional<double> busy_seconds;
  };

  std::optional<Milliseconds> read_at;  // on the monotonic clock
  double seconds = 0;                   // for which it has held its room
  std::vector<Gpu> gpus;                // in the order of the grants, once it has been read
  std::optional<int> exit_status;
};

struct SliceRecord {
  std::string boot;  // PIDs mean nothing in another
  Slice slice;
  bool stopping = false;  // A stop has begun, which the next agent must finish.
  bool was_stopped = false;
  std::optional<Suspension> suspension;
  std::int64_t suspensions = 0;  // that have got as far as kSuspended
  double suspended_seconds = 0;  // in that state, not counting the present time
  StopTerms stop_terms;
  Meter meter;
};

struct VacancyRecord {
  std::string boot;
  Slice slice;
  Milliseconds until{};  // on the monotonic clock
};

struct DrainRecord {
  GpuUuid gpu;
  std::string reason;
};

struct DaemonRecord {
  struct Gpu {
    GpuUuid uuid;
    std::optional<int> compute_mode_found;  // to put back, if it may have been changed
    std::optional<pid_t> server_nvml_pid;
  };

  std::string boot;
  std::vector<Gpu> gpus;  // sorted by UUID
  uid_t uid = 0;
  gid_t gid = 0;
  bool multi_user = false;
  bool exclusive = false;
  bool proven = false;          // false while it is starting
  std::optional<pid_t> server;  // Any other, or none, means that this one died with its clients.
};

// One change to the queue. A request dies with its connection, so only its place is kept: the
// caller gets that back by asking again with the same key.
struct QueueRecord {
  struct Place {
    Ticket ticket = 0;
    uid_t uid = 0;
    std::string key;
    Timestamp since = 0;
    std::optional<Process> caller;  // nothing for a lease
  };

  std::string boot;
  std::vector<Place> joined;  // Users take their turns in the order in which they appear.
  std::optional<Ticket> left;
  bool served = false;                        // and so its user's turn is over
  std::optional<std::vector<KeptRoom>> kept;  // replaces all that was kept before
};

struct HistoryRecord {
  SliceStatus slice;
};

}  // namespace gpuslice::protocol
