// The agent's answer to each call.
#include "agent/agent.h"
#include "agent/serve/report.h"
#include "base/files.h"
#include "base/text.h"
#include "protocol/json.h"

namespace gpuslice {

using protocol::Acquire, protocol::AskConfiguration, protocol::Call, protocol::Done,
    protocol::Granted, protocol::Lookup, protocol::Query, protocol::Relabel, protocol::Release,
    protocol::Reply, protocol::Resize, protocol::Resume, protocol::Retire, protocol::Stop,
    protocol::Suspend;

namespace {

bool is_administrator(const Caller& caller) {
  return caller.peer().uid == 0 || caller.peer().uid == geteuid();
}

void require_administrator(const Caller& caller, const char* action) {
  if (!is_administrator(caller)) {
    throw Error(Code::kDenied, fmt::format("only root may {}", action));
  }
}

void require_owner(const Caller& caller, const Slice& slice, const UserNames& names) {
  if (is_administrator(caller) || caller.peer().uid == slice.uid) return;
  throw Error(Code::kDenied,
              fmt::format("the slice '{}' belongs to {}", slice.name, names.of(slice.uid)),
              "only its owner or root may use it");
}

RunningSlice& lease_for(RunningSlices& slices, const std::string& key) {
  RunningSlice* running = slices.keyed(key, true);
  if (running == nullptr) {
    throw Error(Code::kNotFound, fmt::format("there is no slice for {}", printable(key)));
  }
  return *running;
}

// What the scheduler wrote counts, and of what the caller sent only the key.
std::optional<Request> standing_lease(const StateDirectory& state, const Request& asked) {
  if (!asked.lease || asked.key.find('/') != std::string::npos) return std::nullopt;
  const auto text = read_file(state.standing_lease(asked.key), protocol::kMaxCallSize);
  if (!text) return std::nullopt;
  const Call call = protocol::decode<Call>(*text);
  const auto* acquire = std::get_if<Acquire>(&call);
  return acquire != nullptr ? std::optional(acquire->request) : std::nullopt;
}

}  // namespace

void Agent::dispatch(const CallerPtr& caller, const Call& call) {
  const auto answer = [this, caller, call](const Failure& round_failure) {
    if (!caller->is_connected()) return;
    // A stop is better made on old figures than not at all, and readiness tells of the failure.
    const auto* query = std::get_if<Query>(&call);
    const Failure failure = query != nullptr && round_failure ? round_failure : failure_of([&] {
      std::visit([&](const auto& message) { serve(caller, message); }, call);
    });
    if (failure) caller->fail(*failure);
  };
  const auto* query = std::get_if<Query>(&call);
  if (query == nullptr && !std::holds_alternative<Stop>(call) &&
      !std::holds_alternative<AskConfiguration>(call)) {
    return answer(std::nullopt);
  }
  // All who ask at once share one survey, which can take seconds while the driver is busy.
  next_.wants_utilization = next_.wants_utilization || (query != nullptr && !query->name);
  next_.questions.emplace_back(answer);
  ask_for_round();
}

RunningSlice& Agent::owned_slice(const Caller& caller, const std::string& name) {
  RunningSlice* running = slices_.named(printable(name));
  if (running == nullptr) {
    throw Error(Code::kNotFound, fmt::format("no running slice is named '{}'", printable(name)),
                "see 'gpuslice ls'");
  }
  require_owner(caller, running->slice(), names_);
  return *running;
}

void Agent::reply_when_freed(const CallerPtr& caller, SliceId id, const Reply& freed,
                             const Reply& kept) {
  constexpr Milliseconds kTimeout = 3s;
  RunningSlice* running = slices_.find(id);
  if (running == nullptr) return caller->reply(freed);
  const Watch timer = loop_.after(kTimeout, [caller, kept] { caller->reply(kept); });
  running->when_freed.emplace_back([caller, freed, timer] { caller->reply(freed); });
  wake();
}

void Agent::serve(const CallerPtr& caller, const Acquire& call) {
  const std::optional<Request> standing =
      is_administrator(*caller) ? std::nullopt : standing_lease(options_.state, call.request);
  admission_.submit(caller, standing.value_or(call.request), standing.has_value());
}

void Agent::serve(const CallerPtr& caller, const Lookup& call) {
  const Slice& slice = lease_for(slices_, call.key).slice();
  require_owner(*caller, slice, names_);
  caller->reply(Granted{slice});
}

void Agent::serve(const CallerPtr& caller, const Release& call) {
  require_administrator(*caller, "release a lease");
  admission_.withdraw_lease(call.key);
  RunningSlice* running = slices_.keyed(call.key, true);
  if (running == nullptr) return caller->reply(Done{});
  running->note_release();
  reply_when_freed(caller, running->slice().id, Done{},
                   Done{{fmt::format("{} is kept until its last process leaves the GPU",
                                     running->slice().name)}});
}

void Agent::serve(const CallerPtr& caller, const Relabel& call) {
  require_administrator(*caller, "label a slice");
  lease_for(slices_, call.key).amend([&](Slice& slice) { slice.labels = call.labels; });
  caller->reply(Done{});
}

void Agent::serve(const CallerPtr& caller, const Stop& call) {
  const auto only_of = is_administrator(*caller) ? std::nullopt : std::optional(caller->peer().uid);
  if (admission_.withdraw(printable(call.name), only_of)) {
    wake();
    return caller->reply(Done{});
  }
  if (admission_.is_resuming() && slices_.named(printable(call.name)) == nullptr) {
    // It may name a queued job that is on its way back.
    after_resuming_.emplace_back([this, caller, call] { dispatch(caller, call); });
    return;
  }
  RunningSlice& running = owned_slice(*caller, call.name);
  log("{}: stopping, for {}", running.slice().name, names_.of(caller->peer().uid));
  stopper_.stop(running, [this, caller, slice = running.slice()](
                             const Failure& failure, const std::vector<std::string>& notes) {
    failure ? caller->fail(*failure) : reply_to_stop(caller, slice, {notes});
  });
}

void Agent::reply_to_stop(const CallerPtr& caller, const Slice& slice, Done done) {
  if (!slice.ends_with_its_command()) {
    done.notes.emplace_back(
        "its processes have ended; the slice stays until its scheduler releases it");
    return caller->reply(done);
  }
  const protocol::Failure kept{
      Code::kDenied,
      fmt::format("{} has a process on the GPU that is not its owner's to signal", slice.name),
      "see 'gpuslice ls --json' for its PID"};
  reply_when_freed(caller, slice.id, done, kept);
}

void Agent::serve(const CallerPtr& caller, const Resize& call) {
  const RunningSlice& running = owned_slice(*caller, call.name);
  const Slice& slice = running.slice();
  if (!running.ledger()) {
    throw Error(
        Code::kUnavailable,
        fmt::format("the ledger of {} is gone, so new limits would not reach it", slice.name),
        "try again when its processes that use CUDA have ended");
  }
  if (slice.is_a_schedulers()) {
    require_administrator(*caller, "resize a slice that a scheduler has granted");
  }
  resizer_.submit({.slice = slice.id,
                   .change = {call.memory, call.compute},
                   .is_wanted = [caller] { return caller->is_connected(); },
                   .done =
                       [caller](const Failure& failure, const std::vector<std::string>& notes) {
                         failure ? caller->fail(*failure) : caller->reply(Done{notes});
                       }});
}

void Agent::serve(const CallerPtr& caller, const Suspend& call) {
  throw Error(Code::kInvalid,
              owned_slice(*caller, call.name).slice().name + " cannot be suspended");
}

void Agent::serve(const CallerPtr& caller, const Resume& call) {
  caller->reply(Done{{owned_slice(*caller, call.name).slice().name + " is not suspended"}});
}

void Agent::serve(const CallerPtr& caller, const Query& call) {
  const std::optional<std::string> name =
      call.name ? std::optional(printable(*call.name)) : std::nullopt;
  Status status;
  const std::vector<GpuState> gpu_states = name ? std::vector<GpuState>() : survey_.gpu_states();
  for (const RunningSlice& running : slices_) {
    if (name && running.slice().name != name) continue;
    status.slices.push_back(report_slice(running, gpus_, names_, gpu_states));
  }
  for (const SliceStatus& slice : history_.slices()) {
    if (call.ended_too && (!name || slice.name == name)) status.slices.push_back(slice);
  }
  if (!name) {
    status.gpus = report_gpus(gpus_, survey_, enforcers_, slices_);
    status.missing_gpus = gpus_.missing();
    admission_.report(status);
  }
  caller->reply(std::move(status));
}

void Agent::serve(const CallerPtr& caller, const AskConfiguration&) {
  const Failure obstacle = round_failure_ ? round_failure_ : failure_of([this] {
    restore_files();
    files_.prove_writable();
  });
  std::vector<std::string> pending =
      obstacle ? std::vector{"the agent cannot grant: " + obstacle->cause()}
               : enforcers_.unapplied(survey_.gpu_states());
  if (pending.empty() && std::ranges::none_of(gpus_, &MonitoredGpu::has_answered)) {
    pending.emplace_back("the agent cannot grant: NVML answers for no GPU");
  }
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
  shut_down(Exit::kForGood);
}

}  // namespace gpuslice
