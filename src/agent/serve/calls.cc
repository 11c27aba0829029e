// The agent's answer to each call.
#include "agent/agent.h"
#include "agent/lifecycle/resize.h"
#include "agent/lifecycle/stop.h"
#include "agent/serve/report.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "protocol/json.h"

namespace gpuslice {

using namespace protocol;

namespace {

bool is_administrator(const Caller& caller) {
  return caller.peer().uid == 0 || caller.peer().uid == geteuid();
}

void require_administrator(const Caller& caller, const char* action) {
  if (!is_administrator(caller)) {
    throw Error(Code::kDenied, fmt::format("only root may {}", action));
  }
}

void require_owner(const Caller& caller, const Slice& slice) {
  if (is_administrator(caller) || caller.peer().uid == slice.uid) return;
  throw Error(Code::kDenied,
              fmt::format("the slice '{}' belongs to {}", slice.name, user_name(slice.uid)),
              "only its owner or root may use it");
}

RunningSlice& leased_job(RunningSlices& jobs, const std::string& key) {
  RunningSlice* job = jobs.keyed(key, true);
  if (job == nullptr) {
    throw Error(Code::kNotFound, fmt::format("there is no slice for {}", printable(key)));
  }
  return *job;
}

// What the scheduler wrote counts, and of what the caller sent only the key.
std::optional<Request> standing_lease(const StateDirectory& state, const Request& asked) {
  if (!asked.lease || asked.key.find('/') != std::string::npos) return std::nullopt;
  const auto text = read_file(state.standing_lease(asked.key), kMaxCallSize);
  if (!text) return std::nullopt;
  const Call call = decode<Call>(*text);
  const auto* acquire = std::get_if<Acquire>(&call);
  return acquire != nullptr ? std::optional(acquire->request) : std::nullopt;
}

}  // namespace

void Agent::dispatch(const CallerPtr& caller, const Call& call) {
  const auto answer = [this, caller, call] {
    std::visit([&](const auto& message) { serve(caller, message); }, call);
  };
  const auto* query = std::get_if<Query>(&call);
  wants_utilization_ = wants_utilization_ || (query != nullptr && !query->name);
  const bool needs_figures = query != nullptr || std::holds_alternative<Stop>(call) ||
                             std::holds_alternative<AskConfiguration>(call);
  needs_figures ? after_survey(caller, answer) : answer();
}

// All who ask at once share one survey, which can take seconds while the driver is busy.
void Agent::after_survey(const CallerPtr& caller, EventLoop::Callback answer) {
  awaiting_survey_.emplace_back([caller, answer = std::move(answer)] {
    try {
      if (caller->is_connected()) answer();
    } catch (const Error& error) {
      caller->fail(error);
    }
  });
  look_soon();
}

RunningSlice& Agent::owned_job(const Caller& caller, const std::string& name) {
  RunningSlice* job = jobs_.named(printable(name));
  if (job == nullptr) {
    throw Error(Code::kNotFound, fmt::format("no running slice is named '{}'", printable(name)),
                "see 'gpuslice ls'");
  }
  require_owner(caller, job->slice());
  return *job;
}

// A timer that keeps itself until it has fired.
void Agent::later(Milliseconds delay, EventLoop::Callback callback) {
  const auto timer = std::make_shared<Watch>();
  *timer = loop_.after(delay, [timer, callback = std::move(callback)] {
    timer->reset();
    callback();
  });
}

void Agent::reply_when_freed(const CallerPtr& caller, SliceId id, const Reply& freed,
                             const Reply& kept) {
  constexpr Milliseconds kPatience = 3s;
  RunningSlice* job = jobs_.find(id);
  if (job == nullptr) return caller->reply(freed);
  job->when_freed.emplace_back([caller, freed] { caller->reply(freed); });
  later(kPatience, [caller, kept] { caller->reply(kept); });
  wake();
}

void Agent::serve(const CallerPtr& caller, const Acquire& call) {
  const std::optional<Request> standing =
      is_administrator(*caller) ? std::nullopt : standing_lease(options_.state, call.request);
  admission_.submit(caller, standing.value_or(call.request), standing.has_value());
}

void Agent::serve(const CallerPtr& caller, const Lookup& call) {
  const Slice& slice = leased_job(jobs_, call.key).slice();
  require_owner(*caller, slice);
  caller->reply(Granted{slice});
}

void Agent::serve(const CallerPtr& caller, const Release& call) {
  require_administrator(*caller, "release a lease");
  admission_.withdraw_lease(call.key);
  RunningSlice* job = jobs_.keyed(call.key, true);
  if (job == nullptr) return caller->reply(Done{});
  job->amend([](Slice& slice) { slice.released = true; });
  reply_when_freed(
      caller, job->slice().id, Done{},
      Done{{fmt::format("{} is kept until its last process leaves the GPU", job->slice().name)}});
}

void Agent::serve(const CallerPtr& caller, const Relabel& call) {
  require_administrator(*caller, "label a slice");
  leased_job(jobs_, call.key).amend([&](Slice& slice) { slice.labels = call.labels; });
  caller->reply(Done{});
}

void Agent::serve(const CallerPtr& caller, const Stop& call) {
  const auto only_of = is_administrator(*caller) ? std::nullopt : std::optional(caller->peer().uid);
  if (admission_.withdraw(printable(call.name), only_of)) {
    wake();
    return caller->reply(Done{});
  }
  RunningSlice& job = owned_job(*caller, call.name);
  const Slice& slice = job.slice();
  stoppers_[slice.id].push_back(caller);
  if (stoppers_[slice.id].size() > 1) return;
  log("{}: stopping, for {}", slice.name, user_name(caller->peer().uid));
  const Milliseconds grace = config_.governing().stop_grace;
  const StopOrder order{slice, job.known_processes(), true, mps_.lend_for_stop(slice, grace + 5s),
                        grace};
  const auto had_to_kill = std::make_shared<bool>(false);
  loop_.in_background([order, had_to_kill] { *had_to_kill = stop_processes(order); },
                      [this, order, had_to_kill](const std::optional<Error>& failure) {
                        const std::vector<CallerPtr> callers =
                            std::move(stoppers_.extract(order.slice.id).mapped());
                        for (const CallerPtr& waiting : callers) {
                          failure ? waiting->fail(*failure)
                                  : reply_to_stop(waiting, order, *had_to_kill);
                        }
                      });
}

void Agent::reply_to_stop(const CallerPtr& caller, const StopOrder& order, bool had_to_kill) {
  const Slice& slice = order.slice;
  Done done;
  if (had_to_kill) {
    done.notes.push_back(fmt::format("{} did not end within {} of SIGTERM, and was killed",
                                     slice.name, format_duration(order.grace)));
  }
  if (slice.lease) {
    done.notes.emplace_back(
        "its processes have ended; the slice stays until its scheduler releases it");
    return caller->reply(done);
  }
  const Failure kept{
      Code::kDenied,
      fmt::format("{} has a process on the GPU that is not its owner's to signal", slice.name),
      "see 'gpuslice ls --json' for its PID"};
  reply_when_freed(caller, slice.id, done, kept);
}

void Agent::serve(const CallerPtr& caller, const Resize& call) {
  resizes_.push_back({caller, call});
  wake();
}

// A change outdates the rooms, so a round makes at most one.
void Agent::resize_next(std::span<const GpuState> gpu_states) {
  bool changed = false;
  std::erase_if(resizes_, [&](const PendingResize& pending) {
    if (!pending.caller->is_connected()) return true;
    if (changed) return false;
    try {
      changed = try_resize(pending, gpu_states);
      return changed;
    } catch (const Error& error) {
      pending.caller->fail(error);
      return true;
    }
  });
  if (changed) return wake();
  if (!resizes_.empty()) resize_timer_ = loop_.after(10ms, [this] { wake(); });
}

bool Agent::try_resize(const PendingResize& pending, std::span<const GpuState> gpu_states) {
  const auto& [caller, call, patience] = pending;
  RunningSlice& job = owned_job(*caller, call.name);
  if (job.slice().lease) {
    require_administrator(*caller, "resize a slice that a scheduler has granted");
  }
  if (auto notes = resize(job, call, gpu_states, config_.governing(), jobs_)) {
    log("{}: {}", job.slice().name, join(*notes, "; "));
    caller->reply(Done{std::move(*notes)});
    return true;
  }
  if (!patience.passed()) return false;
  throw Error(Code::kNoCapacity,
              "the driver has yet to free the memory of a process that has ended", "try again");
}

void Agent::serve(const CallerPtr& caller, const Query& call) {
  const std::optional<std::string> name =
      call.name ? std::optional(printable(*call.name)) : std::nullopt;
  Status status;
  const std::vector<GpuState> gpu_states = name ? std::vector<GpuState>() : survey_.gpu_states();
  for (const RunningSlice& job : jobs_) {
    if (name && job.slice().name != name) continue;
    status.slices.push_back(report_slice(job, gpus_, gpu_states));
    if (stoppers_.contains(job.slice().id)) status.slices.back().state = "stopping";
  }
  for (const SliceStatus& slice : history_.slices()) {
    if (call.ended_too && (!name || slice.name == name)) status.slices.push_back(slice);
  }
  if (!name) {
    status.gpus = report_gpus(gpus_, survey_, mps_, jobs_);
    status.missing_gpus = gpus_.missing;
    admission_.report(status);
  }
  caller->reply(std::move(status));
}

void Agent::serve(const CallerPtr& caller, const AskConfiguration&) {
  std::vector<std::string> pending = mps_.unapplied(survey_.gpu_states());
  if (pending.empty() && !config_.is_applied()) {
    pending.emplace_back("the agent is applying its configuration");
  }
  caller->reply(config_.describe(std::move(pending)));
}

void Agent::serve(const CallerPtr& caller, const Retire&) {
  require_administrator(*caller, "replace the agent");
  if (!options_.on_demand) {
    throw Error(Code::kExists,
                fmt::format("an agent is already running at {}, as process {}",
                            options_.state.path(), getpid()),
                "stop that one first");
  }
  caller->reply(Done{});
  shut_down();
}

}  // namespace gpuslice
