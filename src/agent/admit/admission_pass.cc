// One pass over the pending requests: each is granted, refused, or left to wait.
#include "agent/admit/admission.h"
#include "base/log.h"
#include "base/text.h"
#include "policy/residue.h"

namespace gpuslice {
namespace {

// Long enough for memory to be either freed or believed to be somebody else's.
constexpr Milliseconds kDrainPatience = 2 * Residue::kSettleTime + 1s;
// A request whose daemon fails to start moves on to other GPUs only for so long.
constexpr Milliseconds kTimeToTryOtherGpus = 4s;
// For this long, the best fit is waited for even if another GPU has its room ready.
constexpr Milliseconds kTimeToPreferBestFit = 500ms;

Holdings holdings_for(const Plan& plan) {
  Holdings holdings{.slices = 1};
  for (const Grant& grant : plan.grants) holdings.memory += grant.memory;
  return holdings;
}

// A lease that is not enforced promises no memory, so its neighbours' appetite cannot keep it out.
std::vector<GpuState> without_overdrafts(std::span<const GpuState> gpu_states) {
  std::vector<GpuState> booked(gpu_states.begin(), gpu_states.end());
  for (GpuState& gpu_state : booked) {
    gpu_state.usable += std::exchange(gpu_state.unmanaged, 0);
    for (Tenant& tenant : gpu_state.tenants) tenant.memory -= tenant.overdraft;
  }
  return booked;
}

std::string describe(const Slice& slice, std::span<const GpuState> gpu_states) {
  std::vector<std::string> parts;
  parts.reserve(slice.grants.size());
  for (const Grant& grant : slice.grants) {
    Demand size{grant.memory};
    if (grant.compute != 0) size.compute = grant.compute;
    parts.push_back(
        fmt::format("{} on GPU {}", describe(size), state_of(grant.gpu, gpu_states).index));
  }
  return fmt::format("{}, {} ({})", join(parts, " and "), name_of(slice.mode), slice.mode_reason);
}

}  // namespace

void Admission::pass(std::vector<GpuState>& gpu_states) {
  std::vector<Ticket> newcomers = std::exchange(arrivals_, {});
  std::erase_if(newcomers, [&](Ticket ticket) {
    return !pending_.contains(ticket) || !guarded(ticket, [&] { return enrol(ticket); });
  });

  const auto attempt = [&](Ticket ticket) {
    return guarded(ticket, [&] { return try_one(ticket, gpu_states); });
  };
  held_back_.clear();
  reservations_.reserve(gpu_states);
  queue_.pass(attempt);
  if (reservations_.assign(std::exchange(waiters_, {}), gpu_states)) wake_();
  for (const Ticket ticket : std::set(unqueued_)) attempt(ticket);

  // The pass does not reach the back of a long queue, but each newcomer is owed an answer.
  for (const Ticket ticket : newcomers) {
    const auto found = pending_.find(ticket);
    if (found == pending_.end() || found->second.told || found->second.preparing_since) continue;
    const Placement placement = plan_for(ticket, gpu_states);
    const auto* plan = std::get_if<Plan>(&placement);
    const auto refusal =
        plan != nullptr ? check_user_limit(found->second, *plan) : std::get<Refusal>(placement);
    if (refusal && !refusal->may_pass) {
      finish(ticket, protocol::Failure::from(refusal->error));
    } else {
      keep_waiting(ticket, refusal ? refusal->error.cause() : "earlier requests come first");
    }
  }
}

Policy Admission::policy_for(Ticket ticket) const {
  const Pending& pending = pending_.at(ticket);
  const std::optional<Mode> configured = config_.governing().mode;
  const MpsSettings& mps = config_.target().mps;
  Policy policy{pending.owner.uid, Mode::kOverlap, "the default for a fraction of one GPU",
                mps.keep_up,       mps.exclusive,  ticket};
  policy.scheduled = pending.request.lease.has_value();
  policy.tired_of_draining = pending.preparing_since && pending.awaits_mps_on.empty() &&
                             Clock::now() - *pending.preparing_since > kTimeToPreferBestFit;
  if (configured) {
    policy.preferred_mode = *configured;
    policy.preference_reason = "as configured";
  } else if (for_all_users_) {
    policy.preferred_mode = Mode::kIsolated;
    policy.preference_reason = "the default on a shared machine";
  }
  return policy;
}

Placement Admission::plan_for(Ticket ticket, std::span<const GpuState> gpu_states) const {
  const Pending& pending = pending_.at(ticket);
  const Request& request = pending.request;
  Demand demand = request.demand;
  // An attempt at a daemon that hangs takes seconds, and the next GPU's is likely to hang too.
  const bool has_tried_enough =
      pending.preparing_since && Clock::now() - *pending.preparing_since > kTimeToTryOtherGpus;
  if (has_tried_enough && demand.gpus.empty() && !pending.awaits_mps_on.empty() &&
      !state_of(pending.awaits_mps_on.front(), gpu_states).mps_problem.empty()) {
    for (const GpuUuid& gpu : pending.awaits_mps_on) demand.gpus.push_back(gpu.text);
  }
  if (request.lease && !request.lease->enforced) {
    return place(demand, without_overdrafts(gpu_states), policy_for(ticket));
  }
  return place(demand, gpu_states, policy_for(ticket));
}

std::optional<Refusal> Admission::check_user_limit(const Pending& pending, const Plan& plan) {
  if (pending.request.lease) return std::nullopt;
  const uid_t uid = pending.owner.uid;
  const Holdings wanted = holdings_for(plan);
  if (auto error = over_user_limit(config_.governing(), uid, wanted)) return Refusal{*error, false};
  const auto earlier = held_back_.find(uid);
  const Holdings total = jobs_.holdings_of(uid) + wanted +
                         (earlier != held_back_.end() ? earlier->second : Holdings{});
  auto error = over_user_limit(config_.governing(), uid, total);
  if (!error) return std::nullopt;
  if (!pending.patience.passed()) held_back_.emplace(uid, wanted);
  return Refusal{*error, true};
}

Queue::Verdict Admission::try_one(Ticket ticket, std::vector<GpuState>& gpu_states) {
  Pending& pending = pending_.at(ticket);
  const Request& request = pending.request;
  if (const RunningSlice* job = request.lease ? jobs_.keyed(request.key, true) : nullptr) {
    finish(ticket, protocol::Granted{job->slice()});
    return Queue::Verdict::kTryNext;
  }
  if (!request.fingerprint.empty() &&
      (!config_.is_applied() || request.fingerprint != config_.fingerprint_in_force())) {
    throw Error(Code::kUnavailable,
                fmt::format("configuration {} is not in force", request.fingerprint));
  }
  const Placement placement = plan_for(ticket, gpu_states);
  const auto* plan = std::get_if<Plan>(&placement);
  const auto refusal =
      plan != nullptr ? check_user_limit(pending, *plan) : std::get<Refusal>(placement);
  const Waiter waiter{request.name, request.demand, policy_for(ticket)};
  const bool is_queued = !unqueued_.contains(ticket);
  if (!refusal) {
    prepare_and_grant(ticket, *plan, gpu_states);
    if (is_queued && pending_.contains(ticket)) waiters_.push_back(waiter);
    return Queue::Verdict::kTryNext;
  }

  const auto& [error, may_pass] = *refusal;
  if (!may_pass) throw Error(error);
  if (!is_queued) {
    if (!request.wait) throw Error(error);
    throw Error(error.code(),
                fmt::format("gave up after {}: {}", format_duration(*request.wait), error.cause()),
                "wait longer, or change the request");
  }
  keep_waiting(ticket, error.cause());
  if (plan == nullptr) waiters_.push_back(waiter);  // One held back by a limit has no use for room.
  return Queue::Verdict::kBlocked;
}

void Admission::prepare_and_grant(Ticket ticket, const Plan& plan,
                                  std::vector<GpuState>& gpu_states) {
  Pending& pending = pending_.at(ticket);
  Tenant tenant{
      .id = INT64_MAX, .uid = pending.owner.uid, .processes = pending.request.demand.processes};
  const bool reconfiguring =
      !config_.is_applied() && !config_.fingerprint_in_force().empty() && mps_.is_applying();
  const bool mps_ready =
      !reconfiguring && mps_.prepare(plan, pending.owner, policy_for(ticket), gpu_states);
  if (mps_ready && plan.available_now) {
    const Slice& slice = jobs_.add(make_slice(pending, plan)).slice();
    tenant.id = slice.id;
    finish(ticket, protocol::Granted{slice});
    log("{}: granted to {}: {}", slice.name, user_name(slice.uid), describe(slice, gpu_states));
    return move_in(plan, ticket, tenant, gpu_states);
  }

  // Draining is timed from when MPS is ready, since starting or stopping it leaves memory to drain.
  const bool awaited_mps = !pending.awaits_mps_on.empty();
  if (!pending.preparing_since || (mps_ready && awaited_mps)) {
    pending.preparing_since = Clock::now();
  }
  pending.awaits_mps_on = mps_ready ? std::vector<GpuUuid>() : sorted_gpus(plan.grants);
  pending.reason = reconfiguring ? "the agent is applying a new configuration"
                   : mps_ready ? "the driver has yet to free the memory of a process that has ended"
                               : "MPS is starting or stopping";
  const auto waited = std::chrono::ceil<Milliseconds>(Clock::now() - *pending.preparing_since);
  const Milliseconds limit =
      mps_ready ? kDrainPatience : protocol::kLongestPreparation - kDrainPatience;
  if (unqueued_.contains(ticket) && waited > limit) {
    throw Error(mps_ready ? Code::kNoCapacity : Code::kTimeout,
                fmt::format("gave up after {}: {}", format_duration(waited), pending.reason),
                "try again, or add --wait to queue");
  }
  // The driver gives no event for freed memory.
  if (mps_ready) drain_timer_ = loop_.after(std::clamp<Milliseconds>(waited / 8, 2ms, 25ms), wake_);
  move_in(plan, ticket, tenant, gpu_states);
}

Slice Admission::make_slice(const Pending& pending, const Plan& plan) const {
  const Request& request = pending.request;
  Slice slice{.key = request.key,
              .name = request.name,
              .command = request.command,
              .uid = pending.owner.uid,
              .gid = pending.owner.gid,
              .leader = pending.leader,
              .lease = request.lease,
              .labels = request.labels,
              .grants = plan.grants,
              .whole = plan.whole,
              .mode = plan.mode,
              .mode_reason = plan.mode_reason,
              .processes = request.demand.processes,
              .burst = request.demand.burst,
              .fingerprint = config_.fingerprint_in_force()};
  // A user could take a name that a scheduler is about to use, and must not fail its job that way.
  for (int i = 2; request.lease && is_taken(slice.name); ++i) {
    slice.name = fmt::format("{}-{}", printable(request.name.substr(0, kMaxNameLength - 24)), i);
  }
  if (plan.mode == Mode::kOverlap) {
    slice.mps_pipe_directory = mps_.pipe_directory(sorted_gpus(plan.grants));
  }
  slice.launch_percentage = slice.thread_percentage();
  return slice;
}

}  // namespace gpuslice
