// A GPU as placement sees it: a snapshot, with no handles in it.
#pragma once

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "slices/gpu_index.h"
#include "slices/slice.h"

namespace gpuslice {

using Ticket = std::uint64_t;  // a request's number, rising in order of arrival

// A slice's presence on one GPU.
struct Tenant {
  // The id of one that stands for a request whose room is being got ready.
  static constexpr SliceId kNoSliceYet = INT64_MAX;

  struct Suspending {
    bool is_under_way = false;
    bool is_possible = false;
    // The rest are only for a job that wakes on demand.
    bool takes_turns = false;
    std::optional<Milliseconds> idle;  // once that is long enough for it to give up its room
    bool has_had_its_turn = false;
    Milliseconds caution{};  // It goes for a lower priority only once it has been idle so long too.
  };

  SliceId id = 0;
  uid_t uid = 0;
  Mode mode = Mode::kIsolated;
  Bytes memory = 0;  // its limit, or what it holds if that is more
  Compute compute = 0;
  int processes = 1;
  bool whole = false;
  Bytes overdraft = 0;  // the part of `memory` that is beyond its limit
  bool capped = true;
  Priority priority = Priority::kNormal;
  Suspending suspending;
  SliceId returned = 0;  // the id that it would have had, were its last resumption a grant

  SliceId arrival() const { return std::max(id, returned); }
};

// The MPS daemon that covers a GPU, or is starting to.
struct MpsPresence {
  std::vector<GpuUuid> gpus;  // sorted
  std::optional<uid_t> user;  // nothing: it serves everybody
  bool outdated = false;      // started under settings that have changed since
  bool exclusive = false;     // nothing else can use the GPU while it runs
};

// Room that is kept for a queued request, so that smaller ones cannot starve it.
struct Reservation {
  Ticket holder = 0;
  std::string name;
  SliceId since = 0;  // The holder waits for slices up to this one. Later ones must fit beside it.
  Bytes spare_memory = 0;  // what others may still take
  Compute spare_compute = 0;
  Priority priority = Priority::kNormal;  // It does not keep out a higher one.
  // A job that wakes has a call waiting, and the holder may have days to wait.
  bool keeps_out_wakers = false;

  void draw_down(const Tenant& newcomer) {
    spare_memory -= newcomer.memory;
    spare_compute -= newcomer.compute;
  }
};

struct GpuState {
  GpuUuid gpu;
  GpuIndex index;
  Bytes total = 0;
  Bytes unmanaged = 0;  // held by programs outside gpuslice
  Bytes usable = 0;    // total, less that and the driver's reserve; the MPS server is not taken off
  Bytes draining = 0;  // part of `usable` that the driver has yet to get back from dead processes
  bool unsettled = false;  // `draining` is not known to be ours, so `usable` may yet fall
  std::vector<Tenant> tenants;
  std::string fault;                   // why the GPU takes no new jobs
  std::optional<std::string> drained;  // why an administrator has taken it out of service
  bool is_excluded = false;            // and that is the configuration's doing, so it will last

  bool has_hosts_memory = false;
  bool exclusive = false;  // An administrator has allowed it one context at a time.

  std::optional<MpsPresence> mps;
  std::optional<Bytes> mps_memory;  // what a server costs here, once one has been measured
  std::string mps_problem;          // why MPS cannot be used here
  bool mps_problem_may_pass = false;
  int mps_client_limit = 48;

  std::optional<Reservation> reservation;
  std::optional<GpuUuid> parent;  // of a MIG instance
  std::string why_no_driver_cap;  // only where the configuration requires one

  template <typename Amount>
  Amount sum(Amount Tenant::*field) const {
    return std::accumulate(tenants.begin(), tenants.end(), Amount{},
                           [&](Amount sum, const Tenant& tenant) { return sum + tenant.*field; });
  }
  bool has(Mode mode) const {
    return std::any_of(tenants.begin(), tenants.end(),
                       [&](const Tenant& tenant) { return tenant.mode == mode; });
  }
  bool is_exclusive() const { return exclusive || (mps && mps->exclusive); }
  bool taken_whole() const { return !tenants.empty() && tenants.front().whole; }
};

// `gpu` must be among them.
template <typename GpuStates>
auto& state_of(const GpuUuid& gpu, GpuStates& gpu_states) {
  return *std::find_if(gpu_states.begin(), gpu_states.end(),
                       [&](const GpuState& gpu_state) { return gpu_state.gpu == gpu; });
}

// The agent's settings, as they bear on one request.
struct Policy {
  uid_t uid = 0;
  Mode preferred_mode = Mode::kOverlap;
  std::string preference_reason;
  bool mps_kept_up = false;
  bool mps_exclusive = false;
  Ticket ticket = 0;
  bool scheduled = false;  // A scheduler has chosen the GPU, and a refusal would fail its job.
  bool tired_of_draining = false;  // It would now rather have a worse fit that is ready.
  bool capped = true;              // false for a lease that is not enforced
  // Where it has been found room, and waits only for that to be got ready. A reservation that has
  // been made there since does not turn it out.
  std::vector<GpuUuid> admitted_to;
  bool may_use_drained = false;  // for a job that began there, and may finish there
  // What a suspended job holds, where its size follows the GPU's.
  std::map<GpuUuid, Bytes> least_memory;
  bool is_waking = false;       // It is a suspended job that wakes on demand.
  bool is_owed_a_turn = false;  // And it has waited long enough.
};

}  // namespace gpuslice
