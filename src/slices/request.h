#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/process.h"
#include "base/units.h"
#include "slices/mode.h"
#include "slices/priority.h"

namespace gpuslice {

inline constexpr int kMaxGpusInSlice = 16;
inline constexpr int kMaxProcessesInSlice = 1024;
inline constexpr std::size_t kMaxNameLength = 127;
inline constexpr std::size_t kMaxCommandLength = 256;
inline constexpr Milliseconds kLongestKeep = 1h;

// Which of the GPUs with room a job takes: the fullest, or the one with the fewest jobs.
enum class Packing { kPack, kSpread };

struct GpuSize {
  Bytes memory = 0;
  Compute compute = 0;  // 0: no limit and no guarantee
  auto operator<=>(const GpuSize&) const = default;
};

// Everything about a request that decides whether and where it fits. Sizes are for each GPU.
struct Demand {
  std::optional<Bytes> memory;
  std::optional<Compute> compute;
  std::optional<Fraction> share;
  std::optional<int> gpu_count;
  std::vector<std::string> gpus;                         // indices, UUIDs or prefixes of UUIDs
  std::optional<std::vector<std::string>> visible_gpus;  // the only ones that may be chosen
  std::optional<Mode> mode;                              // met or refused, never changed
  std::optional<Mode> preferred_mode;                    // in place of the agent's own preference
  int processes = 1;
  bool burst = false;
  Priority priority = Priority::kNormal;
  bool suspendable = false;                  // on request, and for a higher priority
  std::optional<Milliseconds> suspend_idle;  // and, once it has been idle so long, for anybody
  std::optional<Packing> placement;
  bool in_a_sweep = false;  // It is one of many alike, which changes the default placement.
  // By UUID, in place of `memory` and `compute`. A scheduler may set aside unequal parts of GPUs.
  std::map<std::string, GpuSize> sizes;

  bool may_be_suspended() const { return suspendable || suspend_idle; }
  bool is_whole_gpu() const { return share ? share->is_whole() : !memory; }
  // Jobs with no limit on compute only slow each other down on one GPU.
  bool spreads() const {
    return placement ? placement == Packing::kSpread : in_a_sweep && memory && !compute;
  }
  int count() const { return gpus.empty() ? gpu_count.value_or(1) : static_cast<int>(gpus.size()); }
  auto operator<=>(const Demand&) const = default;
};

// A slice that a scheduler holds for somebody else's job, until it releases it. Only root, or the
// user whose agent it is, may ask for one; but see StateDirectory::standing_lease.
struct Lease {
  uid_t uid = 0;
  gid_t gid = 0;
  std::optional<Process> anchor;  // if it ends, the lease does too
  // For a container, whose user is unknown: anyone who has the slice's directory mounted may use
  // it.
  bool any_user = false;
  bool enforced = true;  // if not, the room is booked and use is counted, but nothing is limited
  std::string pod;       // the UID of the one pod that it is for, which names that pod's cgroup
};

// Says that the job is a container's. Its processes can be any user's, and need not descend from
// one another: they are those that have the slice's directory mounted.
struct Container {
  // Its first process, for a caller that is the runtime's hook. Otherwise the caller leads.
  std::optional<Process> leader;
  // Whose slice it is, in place of the caller. Only root's word for that is taken.
  std::optional<uid_t> uid;
  std::optional<gid_t> gid;
};

using Labels = std::map<std::string, std::string>;

struct Request {
  // Chosen by the caller. Asking again with the same key gives the same slice, not a second one.
  std::string key;
  std::string name;     // empty: made from the command
  std::string command;  // for people to read
  Demand demand;
  std::optional<Milliseconds> wait;  // for room; nothing means to refuse at once
  std::optional<Lease> lease;        // nothing: the slice lasts as long as the calling process
  std::string fingerprint;           // if set, grant only while this configuration is in force
  Labels labels;
  // The agent's features that this request relies on. An agent that lacks one refuses it.
  std::vector<std::string> needs;
  std::optional<Milliseconds> keep;  // its room, after it has ended, for the next of its name
  std::optional<Container> container;

  // As for the Slice that it asks for.
  bool ends_with_its_command() const { return !lease; }
  bool is_a_schedulers() const { return lease.has_value(); }
  bool enforced() const { return !lease || lease->enforced; }
};

// Throws Error(kInvalid) for a request that no machine could meet. Messages name the CLI's options.
void validate(const Demand& demand);
void validate(const Request& request);

// "6 GiB and 25% of compute on each of 2 GPUs"
std::string describe(const Demand& demand);

// A command line as `ls` shows it, cut to what a request may hold.
std::string summarize_command(const std::vector<std::string>& command);
// Such a line as other users see it, since arguments and variables can hold secrets: "python ...".
std::string without_arguments(std::string_view command);

}  // namespace gpuslice
