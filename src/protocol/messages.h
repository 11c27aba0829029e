// The agent's protocol. A connection carries one call and then its reply, each a line of JSON with
// a "version" and a "type". Waiting may come before the reply. Hanging up withdraws the call.
//
// Unknown fields are ignored and missing ones take their defaults, so fields can be added within a
// version. Every call can safely be made again after a broken connection.
#pragma once

#include <array>
#include <map>
#include <string>
#include <variant>

#include "base/cold_start.h"
#include "base/error.h"
#include "protocol/status.h"
#include "slices/slice.h"

namespace gpuslice::protocol {

inline constexpr int kVersion = 1;
inline constexpr std::size_t kMaxCallSize = 16384;
// The longest that the agent works on a grant that has room: starting MPS, or waiting for memory.
inline constexpr Milliseconds kLongestPreparation = 40s + kColdStart;
// The longest that a Stop can take, whatever the configured grace.
inline constexpr Milliseconds kLongestStop = 65min;
inline constexpr Milliseconds kLongestGrace = 1h;  // that a Stop may ask for
// The longest that a client waits for the driver to move a job's state to the host, or back.
inline constexpr Milliseconds kLongestMove = 30min;

// The cause of a refusal that clients know by its text, since its code also means "too busy".
inline constexpr char kTakenOutOfQueue[] = "'gpuslice stop' took it out of the queue";
// How the cause begins of a refusal whose next step suits any front end.
inline constexpr char kNoDriverCap[] = "the driver's cap is required, and cannot be applied: ";

// What an agent can do that the first release's could not. An older agent would ignore a new field
// and grant the slice without it, so a request names in `needs` each feature that it relies on, and
// the client checks those against the agent's list before it asks.
inline constexpr std::array<std::string_view, 12> kFeatures{
    "needs",             // it refuses a request that needs a feature which it lacks
    "queue_places",      // queued requests keep their places when it restarts
    "compute_in_force",  // it reports the share in force, and how long a job has been held back
    "containers",        // it knows Request::container
    "priority",          // it knows Demand::priority
    "suspend",           // it suspends and resumes jobs
    "keep",              // it knows Request::keep
    "placement",         // it knows Demand::placement
    "stop_terms",        // it knows more of a Stop than its name
    "drain",             // it takes GPUs out of service
    "usage",             // it keeps accounts
    "sizes",             // it knows Demand::sizes
};

// The request's own `needs`, and those that follow from its options.
inline std::vector<std::string> features_needed_by(const Request& request) {
  std::vector<std::string> needs = request.needs;
  if (request.demand.priority != Priority::kNormal) needs.emplace_back("priority");
  if (request.demand.may_be_suspended()) needs.emplace_back("suspend");
  if (request.keep) needs.emplace_back("keep");
  if (request.demand.placement) needs.emplace_back("placement");
  if (request.container) needs.emplace_back("containers");
  if (!request.demand.sizes.empty()) needs.emplace_back("sizes");
  return needs;
}

// Throws unless each of `needs` is among `features`.
template <typename Features>
void require_features(const std::vector<std::string>& needs, const Features& features) {
  for (const std::string& need : needs) {
    if (std::ranges::count(features, need) > 0) continue;
    throw Error(Code::kInvalid,
                fmt::format("the agent is of an older release, which lacks the feature '{}'", need),
                "restart gpusliced from this release: running jobs are not affected");
  }
}

struct Acquire {  // -> Granted
  Request request;
};
struct Lookup {  // -> Granted
  std::string key;
  bool as_member = false;  // The caller is in the job's cgroup, and its program is about to start.
};
struct Release {  // -> Done, once the slice is free or its processes have had time to go
  std::string key;
};
struct Relabel {  // -> Done
  std::string key;
  Labels labels;
};
struct StopTerms {
  std::optional<Milliseconds> grace;  // in place of the configured one
  bool main_only = false;  // While the job's command lives, its other processes get no SIGTERM.

  bool operator==(const StopTerms&) const = default;
};
struct Stop {  // -> Done, once the slice is free
  std::string name;
  StopTerms terms;
  bool all = false;  // in place of a name: all of the caller's own
};
struct Resize {  // -> Done
  std::string name;
  std::optional<Bytes> memory;
  std::optional<Compute> compute;
};
struct Suspend {  // -> Done, once the slice holds nothing on its GPUs
  std::string name;
};
struct Resume {  // -> Done, once the job runs
  std::string name;
  std::optional<Milliseconds> wait;  // as a Request's
};
struct Query {  // -> Status
  bool ended_too = false;
  std::optional<std::string> name;  // only slices of this name, and no GPUs or queue
};
struct SetDrained {                   // -> Done
  std::string gpu;                    // as in Demand::gpus
  std::optional<std::string> reason;  // nothing: put it back in service
};
struct AskUsage {  // -> UsageReport
  Timestamp since = 0;
  std::string by = "user";  // or "gpu", or "name"
};
struct AskConfiguration {};  // -> Configuration
struct Retire {};            // -> Done; an agent that was started on demand makes way

using Call = std::variant<Acquire, Lookup, Release, Relabel, Stop, Resize, Query, AskConfiguration,
                          Retire, Suspend, Resume, SetDrained, AskUsage>;

struct Granted {
  Slice slice;
};
struct Waiting {
  std::string reason;
  bool is_moving = false;  // A job's state is being moved for this call, so it may take longer.
};
struct Done {
  std::vector<std::string> notes;
};
struct Configuration {
  std::string fingerprint;                      // of what is in force; empty if nothing is yet
  std::map<std::string, std::string> settings;  // the same, spelled out
  std::vector<std::string> pending;             // what keeps the agent from being ready
  std::optional<std::string> rejected;          // why its file, as it is now, was not accepted
  bool changing = false;                        // another is on its way to replace it
  std::vector<std::string> features;            // the agent's kFeatures
};
struct Failure {
  Code code = Code::kSystem;
  std::string cause;
  std::string next_step;

  static Failure from(const Error& error) {
    return {error.code(), error.cause(), error.next_step()};
  }
  Error error() const { return {code, cause, next_step}; }
};

using Reply = std::variant<Granted, Waiting, Done, Status, UsageReport, Configuration, Failure>;

}  // namespace gpuslice::protocol
