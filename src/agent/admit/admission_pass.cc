// One pass over the pending requests: each is granted, refused, or left to wait.
#include "agent/admit/admission.h"
#include "agent/observe/monitored_gpu.h"
#include "agent/state_files.h"
#include "base/text.h"
#include "policy/residue.h"
#include "policy/vacancy.h"

namespace gpuslice {
namespace {

// Long enough for memory to be either freed or believed to be somebody else's.
constexpr Milliseconds kDrainTimeout = Residue::kLongestDrain + 1s;
// A request whose daemon fails to start moves on to other GPUs only for so long.
constexpr Milliseconds kTimeToTryOtherGpus = 4s;
// For this long, the best fit is waited for even if another GPU has its room ready.
constexpr Milliseconds kTimeToPreferBestFit = 500ms;

Tenant tenant_for(SliceId id, const Demand& demand, const Policy& policy) {
  return {.id = id, .uid = policy.uid, .processes = demand.processes, .capped = policy.capped};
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
  enrol_arrivals();
  enrol_returns();
  if (is_resuming_) {
    if (places_.awaits_callers() || !arrivals_.empty()) {
      timer_ = loop_.at(places_.give_up_at(), wake_);
      return;
    }
    resume(gpu_states);
  }

  held_back_.clear();
  reservations_.reserve(gpu_states);
  // Those that have been found room go first, or one that came later could take it.
  // So do those that room is kept for, however long the queue is.
  std::set<Ticket> tried_first = preparing_;
  for (const Vacancy& vacancy : slices_.vacancies()) {
    const auto successor = names_.find({vacancy.slice.name, vacancy.slice.uid});
    if (successor != names_.end()) tried_first.insert(successor->second);
  }
  const auto attempt = [&](Ticket ticket) {
    return guarded(ticket, [&] { return try_with_its_vacancy(ticket, gpu_states); });
  };
  const auto attempt_once = [&](Ticket ticket) {
    if (!tried_first.contains(ticket)) return attempt(ticket);
    return preparing_.contains(ticket) ? Queue::Verdict::kTryNext : Queue::Verdict::kBlocked;
  };
  // All of that holds within a priority. A higher one takes even the room that a lower has found.
  for (const Priority priority : {Priority::kHigh, Priority::kNormal, Priority::kLow}) {
    const auto is_due = [&](Ticket ticket) {
      return pending_.contains(ticket) && pending_.at(ticket).request.demand.priority == priority;
    };
    for (const Ticket ticket : tried_first) {
      if (is_due(ticket)) attempt(ticket);
    }
    queue_.pass(priority, attempt_once);
    for (const Ticket ticket : std::set(unqueued_)) {
      if (is_due(ticket)) attempt_once(ticket);
    }
  }
  if (reservations_.assign(std::exchange(waiters_, {}), gpu_states)) wake_();
  places_.keep(reservations_.kept());
  for (const Ticket ticket : std::exchange(newcomers_, {})) answer_newcomer(ticket, gpu_states);
  report_returns();
}

void Admission::resume(std::span<const GpuState> gpu_states) {
  is_resuming_ = false;
  places_.stop_waiting();
  queue_.order_turns(places_.turns());
  for (const KeptRoom& room : places_.kept()) {
    if (pending_.contains(room.holder) &&
        std::ranges::count(gpu_states, room.gpu, &GpuState::gpu) > 0) {
      reservations_.restore(room, waiter_for(room.holder));
    }
  }
  for (const auto& [gpu, newest] : std::exchange(departures_, {})) {
    reservations_.note_departure(gpu, newest);
  }
}

void Admission::note_departure(const GpuUuid& gpu) {
  if (is_resuming_) departures_.emplace(gpu, slices_.newest_id());
  reservations_.note_departure(gpu, slices_.newest_id());
}

// A pass does not reach the back of a long queue, but each newcomer is owed an answer.
void Admission::answer_newcomer(Ticket ticket, std::span<const GpuState> gpu_states) {
  const auto found = pending_.find(ticket);
  if (found == pending_.end() || found->second.told || found->second.is_preparing()) return;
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

Waiter Admission::waiter_for(Ticket ticket) const {
  const Request& request = pending_.at(ticket).request;
  return {request.name, request.demand, policy_for(ticket)};
}

Policy Admission::policy_for(Ticket ticket) const {
  const Pending& pending = pending_.at(ticket);
  const std::optional<Mode> configured = config_.governing().mode;
  const MpsSettings& mps = config_.target().mps;
  Policy policy{pending.owner.uid, Mode::kOverlap, "the default for a fraction of one GPU",
                mps.keep_up,       mps.exclusive,  ticket};
  policy.scheduled = pending.request.is_a_schedulers();
  policy.capped = pending.request.enforced();
  policy.admitted_to = pending.admitted_to;
  policy.tired_of_draining = pending.awaits == Awaits::kDrain &&
                             loop_.since(pending.preparing_since) > kTimeToPreferBestFit;
  if (pending.returning) describe_return(*pending.returning, policy);
  if (configured) {
    policy.preferred_mode = *configured;
    policy.preference_reason = "as configured";
  } else if (options_.for_all_users) {
    policy.preferred_mode = Mode::kIsolated;
    policy.preference_reason = "the default on a shared machine";
  }
  return policy;
}

Placement Admission::plan_for(Ticket ticket, std::span<const GpuState> gpu_states) const {
  const Pending& pending = pending_.at(ticket);
  Demand demand = pending.request.demand;
  // An attempt at a daemon that hangs takes seconds, and the next GPU's is likely to hang too.
  const bool has_tried_enough = pending.awaits == Awaits::kEnforcer &&
                                loop_.since(pending.preparing_since) > kTimeToTryOtherGpus;
  if (has_tried_enough && demand.gpus.empty() &&
      !state_of(pending.admitted_to.front(), gpu_states).mps_problem.empty()) {
    for (const GpuUuid& gpu : pending.admitted_to) demand.gpus.push_back(gpu.text);
  }
  Policy policy = policy_for(ticket);
  if (const Vacancy* vacancy = policy.admitted_to.empty() ? vacancy_for(pending) : nullptr;
      vacancy != nullptr && asks_no_more_than(vacancy->slice, demand, gpu_states, policy)) {
    policy.admitted_to = sorted_gpus(vacancy->slice.grants);
  }
  Placement placement = place(demand, gpu_states, policy);
  // The last agent thought that it could fit, so it may need a GPU that this one has yet to find.
  // A suspended job has nowhere else to go.
  if (auto* refusal = std::get_if<Refusal>(&placement);
      refusal != nullptr &&
      (pending.returning || (pending.has_returned && !gpus_.missing().empty()))) {
    refusal->may_pass = true;
  }
  return placement;
}

std::optional<Refusal> Admission::check_user_limit(const Pending& pending, const Plan& plan) {
  const uid_t uid = pending.owner.uid;
  // A suspended job has counted against its user's limits all along.
  if (pending.request.is_a_schedulers() || pending.returning || !limits_.are_known_for(uid))
    return std::nullopt;
  const Holdings wanted = holdings_for(plan.grants, pending.request.demand.burst);
  if (auto error = limits_.check(uid, wanted)) return Refusal{*error, false};
  const auto earlier = held_back_.find(uid);
  const Holdings total = slices_.holdings_of(uid, pending.request.name) + wanted +
                         (earlier != held_back_.end() ? earlier->second : Holdings{});
  auto error = limits_.check(uid, total);
  if (!error) return std::nullopt;
  if (!loop_.has_reached(pending.give_up_at)) held_back_.emplace(uid, wanted);
  return Refusal{*error, true};
}

// The vacancy stays in the way of the rest, unless the request has taken its place.
Queue::Verdict Admission::try_with_its_vacancy(Ticket ticket, std::vector<GpuState>& gpu_states) {
  const Vacancy* vacancy = vacancy_for(pending_.at(ticket));
  if (vacancy == nullptr) return try_one(ticket, gpu_states);
  std::vector<GpuState> vacated = vacated_by(vacancy->slice, gpu_states);
  const Queue::Verdict verdict = try_one(ticket, vacated);
  if (verdict == Queue::Verdict::kTryNext) gpu_states = std::move(vacated);
  return verdict;
}

Queue::Verdict Admission::try_one(Ticket ticket, std::vector<GpuState>& gpu_states) {
  Pending& pending = pending_.at(ticket);
  const Request& request = pending.request;
  if (const RunningSlice* running = request.lease ? slices_.keyed(request.key, true) : nullptr) {
    finish(ticket, protocol::Granted{running->slice()});
    return Queue::Verdict::kTryNext;
  }
  if (!request.fingerprint.empty() &&
      (!config_.is_applied() || request.fingerprint != config_.fingerprint_in_force())) {
    throw Error(Code::kUnavailable,
                fmt::format("configuration {} is not in force", request.fingerprint));
  }
  check_priority(pending);
  const Placement placement = plan_for(ticket, gpu_states);
  const auto* plan = std::get_if<Plan>(&placement);
  const auto refusal =
      plan != nullptr ? check_user_limit(pending, *plan) : std::get<Refusal>(placement);
  const Waiter waiter = waiter_for(ticket);
  const bool is_queued = !unqueued_.contains(ticket);
  if (!refusal || (plan == nullptr && refusal->may_pass && make_way_for(ticket, gpu_states))) {
    if (!refusal) prepare_and_grant(ticket, *plan, gpu_states);
    if (is_queued && pending_.contains(ticket)) waiters_.push_back(waiter);
    return Queue::Verdict::kTryNext;
  }

  const auto& [error, may_pass] = *refusal;
  if (!may_pass) throw Error(error);
  if (!is_queued) {
    const Error refused = plan == nullptr ? with_who_cannot_go(error, request.demand) : error;
    if (!request.wait) throw Error(refused);
    throw Error(
        error.code(),
        fmt::format("gave up after {}: {}", format_duration(*request.wait), refused.cause()),
        "wait longer, or change the request");
  }
  keep_waiting(ticket, error.cause());
  if (plan == nullptr) waiters_.push_back(waiter);  // One held back by a limit has no use for room.
  return Queue::Verdict::kBlocked;
}

void Admission::check_priority(const Pending& pending) const {
  const uid_t uid = pending.owner.uid;
  if (pending.request.demand.priority != Priority::kHigh || !options_.for_all_users || uid == 0 ||
      pending.request.is_a_schedulers() || pending.returning) {
    return;
  }
  if (const auto limits = limits_.of(uid); limits && !limits->high_priority) {
    throw Error(Code::kDenied,
                fmt::format("user {} may not use priority high here", user_names_.of(uid)),
                "leave it out, or ask an administrator to set highPriority under gpuslice.limits");
  }
}

// Names a job that would have given way, if it could be suspended.
Error Admission::with_who_cannot_go(const Error& refusal, const Demand& demand) const {
  for (const RunningSlice& running : slices_) {
    if (running.slice().priority >= demand.priority && !running.idle_time_over_threshold())
      continue;
    if (const auto trouble = running.trouble_with_suspending()) {
      return {refusal.code(), fmt::format("{}, and {}", refusal.cause(), *trouble),
              refusal.next_step()};
    }
  }
  return refusal;
}

// Has other jobs suspended, if that is all that the request needs.
bool Admission::make_way_for(Ticket ticket, std::vector<GpuState>& gpu_states) {
  Pending& pending = pending_.at(ticket);
  const Request& request = pending.request;
  const bool is_entitled =
      pending.returning ? slices_.find(pending.returning->slice)->state() != SliceState::kStopping
                        : request.is_a_schedulers() || limits_.are_known_for(pending.owner.uid);
  std::optional<Eviction> eviction =
      is_entitled ? make_way(request.demand, gpu_states, policy_for(ticket)) : std::nullopt;
  if (!eviction || check_user_limit(pending, eviction->plan)) return false;
  const Failure failure = failure_of([&] { suspender_.evict(eviction->victims, request.name); });
  log_failure(failure);
  if (failure) return false;
  for (const Victim& victim : eviction->victims) {
    for (GpuState& gpu_state : gpu_states) {
      for (Tenant& tenant : gpu_state.tenants) {
        if (tenant.id == victim.id) tenant.suspending = {.is_under_way = true};
      }
    }
  }
  // A tenant in mode overlap would have an MPS server started beside jobs that are still there.
  eviction->plan.mode = Mode::kIsolated;
  const char* reason = "other jobs are being suspended to make room";
  if (pending.awaits != Awaits::kSuspensions)
    pending.caller->tell({.reason = reason, .is_moving = true});
  hold_room(ticket, eviction->plan, Awaits::kSuspensions, reason, gpu_states);
  return true;
}

// Why a request that has room cannot be granted yet, other than memory that is draining.
std::optional<std::string> Admission::prepare(Ticket ticket, const Plan& plan,
                                              std::span<const GpuState> gpu_states) {
  const Pending& pending = pending_.at(ticket);
  if (!config_.is_applied() && !config_.fingerprint_in_force().empty() && enforcer_.is_applying()) {
    return "the agent is applying a new configuration";
  }
  if (!pending.request.is_a_schedulers() && !pending.returning &&
      !limits_.are_known_for(pending.owner.uid)) {
    return "the user's name is being looked up, for the limits on users";
  }
  return enforcer_.prepare(plan, pending.owner, policy_for(ticket), gpu_states);
}

void Admission::grant(Ticket ticket, const Plan& plan, std::vector<GpuState>& gpu_states) {
  const Pending& pending = pending_.at(ticket);
  if (pending.returning) return grant_return(ticket, plan, gpu_states);
  const Slice& slice = slices_.add(make_slice(pending, plan)).slice();
  move_in(plan, ticket, tenant_for(slice.id, pending.request.demand, policy_for(ticket)),
          gpu_states);
  finish(ticket, protocol::Granted{slice});
  log("{}: granted to {}: {}", slice.name, user_names_.of(slice.uid), describe(slice, gpu_states));
}

void Admission::prepare_and_grant(Ticket ticket, const Plan& plan,
                                  std::vector<GpuState>& gpu_states) {
  const bool is_queued = !unqueued_.contains(ticket);
  std::optional<std::string> hitch = prepare(ticket, plan, gpu_states);
  if (!hitch && plan.available_now) {
    const Failure failure = failure_of([&] { grant(ticket, plan, gpu_states); });
    if (!failure || !pending_.contains(ticket)) return;
    // A shortage passes, and must not cost a request its place.
    if (!is_queued || failure->code() != Code::kSystem) throw Error(*failure);
    hitch = failure->cause();
    keep_waiting(ticket, *hitch);
  }

  hold_room(ticket, plan, hitch ? Awaits::kEnforcer : Awaits::kDrain,
            hitch.value_or("the driver has yet to free the memory of a process that has ended"),
            gpu_states);
}

// Enters the request in the GPUs' states while its room is got ready, so that nothing takes that.
void Admission::hold_room(Ticket ticket, const Plan& plan, Awaits awaits, std::string reason,
                          std::vector<GpuState>& gpu_states) {
  Pending& pending = pending_.at(ticket);
  // Draining is timed from when MPS is ready, since starting or stopping it leaves memory to drain.
  const bool goes_on = pending.awaits == Awaits::kDrain && awaits == Awaits::kEnforcer;
  if (std::exchange(pending.awaits, awaits) != awaits && !goes_on)
    pending.preparing_since = loop_.now();
  preparing_.insert(ticket);
  pending.admitted_to = sorted_gpus(plan.grants);
  pending.reason = std::move(reason);
  const Milliseconds waited = loop_.since(pending.preparing_since);
  const Milliseconds limit = awaits == Awaits::kSuspensions ? protocol::kLongestMove / 2
                             : awaits == Awaits::kEnforcer
                                 ? protocol::kLongestPreparation - kDrainTimeout
                                 : kDrainTimeout;
  if (unqueued_.contains(ticket) && waited > limit) {
    throw Error(awaits == Awaits::kDrain ? Code::kNoCapacity : Code::kTimeout,
                fmt::format("gave up after {}: {}", format_duration(waited), pending.reason),
                "try again, or add --wait to queue");
  }
  // The driver gives no event for freed memory.
  if (awaits == Awaits::kDrain)
    timer_ = loop_.after(std::clamp<Milliseconds>(waited / 8, 2ms, 25ms), wake_);
  move_in(plan, ticket, tenant_for(Tenant::kNoSliceYet, pending.request.demand, policy_for(ticket)),
          gpu_states);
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
              .priority = request.demand.priority,
              .suspendable = request.demand.may_be_suspended(),
              .suspend_idle = request.demand.suspend_idle,
              .keep = request.keep,
              .family = family_of(request),
              .fingerprint = config_.fingerprint_in_force()};
  if (!request.is_a_schedulers())
    slice.run_time = limits_.of(slice.uid).value_or(UserLimits()).run_time;
  slice.is_a_containers = request.container.has_value();
  // A user could take a name that a scheduler is about to use, and must not fail its job that way.
  for (int i = 2; request.is_a_schedulers() && is_taken(slice.name, std::nullopt); ++i) {
    slice.name = fmt::format("{}-{}", printable(request.name.substr(0, kMaxNameLength - 24)), i);
  }
  return slice;
}

}  // namespace gpuslice
