// The agent's answer to each call.
#include "agent/agent.h"
#include "agent/serve/confirming_caller.h"
#include "agent/serve/report.h"
#include "base/files.h"
#include "base/text.h"
#include "policy/selection.h"
#include "protocol/json.h"

namespace gpuslice {

using protocol::Acquire, protocol::AskConfiguration, protocol::Call, protocol::Done,
    protocol::Granted, protocol::Lookup, protocol::Query, protocol::Relabel, protocol::Release,
    protocol::Reply, protocol::Resize, protocol::Resume, protocol::Retire, protocol::Stop,
    protocol::Suspend;

namespace {

template <typename... Messages>
bool is_any_of(const Call& call) {
  return (std::holds_alternative<Messages>(call) || ...);
}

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
  if (!is_any_of<Query, Stop, Suspend, Resume, protocol::SetDrained, protocol::AskUsage,
                 AskConfiguration>(call)) {
    return answer(std::nullopt);
  }
  const auto* query = std::get_if<Query>(&call);
  if (query != nullptr && !is_administrator(*caller)) names_.look_up(caller->peer().uid);
  // All who ask at once share one survey, which can take seconds while the driver is busy.
  next_.wants_utilization = next_.wants_utilization || (query != nullptr && !query->name);
  next_.questions.emplace_back(answer);
  ask_for_round();
}

// The caller's own job comes first, and then anybody's. USER/NAME settles a doubt.
Agent::OwnedName Agent::resolve(const Caller& caller, const std::string& text) {
  const auto owners_of = [this](const std::string& name) {
    std::set<uid_t> owners = admission_.users_asking_for(name);
    for (const RunningSlice* running : slices_.all_named(name)) owners.insert(running->slice().uid);
    for (const Vacancy& vacancy : slices_.vacancies()) {
      if (vacancy.slice.name == name) owners.insert(vacancy.slice.uid);
    }
    return owners;
  };
  std::string name = printable(text);
  std::set<uid_t> owners = owners_of(name);
  if (const std::size_t slash = name.find('/'); owners.empty() && slash != std::string::npos) {
    const std::string user = name.substr(0, slash);
    owners = owners_of(name.substr(slash + 1));
    std::erase_if(owners,
                  [&](uid_t uid) { return user != names_.of(uid) && user != std::to_string(uid); });
    if (!owners.empty()) name.erase(0, slash + 1);
  }
  if (owners.empty() || owners.contains(caller.peer().uid)) return {caller.peer().uid, name};
  const uid_t first = *owners.begin();
  require_owner(caller, {.name = name, .uid = first}, names_);
  if (owners.size() == 1) return {first, name};
  throw Error(Code::kInvalid, fmt::format("{} users have a job named '{}'", owners.size(), name),
              fmt::format("say whose, as in '{}/{}'", names_.of(first), name));
}

RunningSlice& Agent::owned_slice(const Caller& caller, const std::string& name) {
  const OwnedName owned = resolve(caller, name);
  RunningSlice* running = slices_.named(owned.name, owned.uid);
  if (running == nullptr) {
    throw Error(Code::kNotFound, fmt::format("no running slice is named '{}'", printable(name)),
                "see 'gpuslice ls'");
  }
  return *running;
}

void Agent::reply_when_freed(const Answer& answer, SliceId id, const Reply& freed,
                             const Reply& kept) {
  constexpr Milliseconds kTimeout = 3s;
  RunningSlice* running = slices_.find(id);
  if (running == nullptr) return answer(freed);
  const Watch timer = loop_.after(kTimeout, [answer, kept] { answer(kept); });
  running->when_freed.emplace_back([answer, freed, timer] { answer(freed); });
  wake();
}

// A new slice whose limits cannot all be put in force is taken back.
void Agent::reply_when_in_force(const CallerPtr& caller, SliceId id, Occasion::Kind kind,
                                const Reply& reply) {
  RunningSlice* running = slices_.find(id);
  if (running == nullptr) return caller->reply(reply);
  enforcers_.confirm(*running, {kind, caller->peer().pid}, [=, this](const Failure& failure) {
    RunningSlice* granted = kind == Occasion::Kind::kGrant ? slices_.find(id) : nullptr;
    // The enforcers may have added to the slice.
    if (!failure) return caller->reply(granted != nullptr ? Granted{granted->slice()} : reply);
    if (granted != nullptr && granted->attached().empty()) {
      granted->note_release();
      wake();
    }
    caller->fail(*failure);
  });
}

void Agent::serve(const CallerPtr& caller, const Acquire& call) {
  const std::optional<Request> standing =
      is_administrator(*caller) ? std::nullopt : standing_lease(options_.state, call.request);
  const auto confirm = [this, caller](const Granted& granted) {
    reply_when_in_force(caller, granted.slice.id, Occasion::Kind::kGrant, granted);
  };
  admission_.submit(std::make_shared<ConfirmingCaller>(caller, confirm),
                    standing.value_or(call.request), standing.has_value());
}

void Agent::serve(const CallerPtr& caller, const Lookup& call) {
  const Slice& slice = lease_for(slices_, call.key).slice();
  require_owner(*caller, slice, names_);
  if (!call.as_member) return caller->reply(Granted{slice});
  reply_when_in_force(caller, slice.id, Occasion::Kind::kMemberStarts, Granted{slice});
}

void Agent::serve(const CallerPtr& caller, const Release& call) {
  require_administrator(*caller, "release a lease");
  admission_.withdraw_lease(call.key);
  RunningSlice* running = slices_.keyed(call.key, true);
  if (running == nullptr) return caller->reply(Done{});
  running->note_release();
  reply_when_freed(std::bind_front(&Caller::reply, caller), running->slice().id, Done{},
                   Done{{fmt::format("{} is kept until its last process leaves the GPU",
                                     running->slice().name)}});
}

void Agent::serve(const CallerPtr& caller, const Relabel& call) {
  require_administrator(*caller, "label a slice");
  lease_for(slices_, call.key).amend([&](Slice& slice) { slice.labels = call.labels; });
  caller->reply(Done{});
}

void Agent::serve(const CallerPtr& caller, const Stop& call) {
  if (call.terms.grace > protocol::kLongestGrace) {
    throw Error(Code::kInvalid, "--grace takes an hour at most", "give a shorter time");
  }
  const OwnedName owned = resolve(*caller, call.name);
  const bool is_running = slices_.named(owned.name, owned.uid) != nullptr;
  if (!call.all && !is_running && admission_.withdraw(owned.uid, owned.name)) {
    wake();
    return caller->reply(Done{});
  }
  if (admission_.is_resuming() && !is_running) {
    // It may name a queued job that is on its way back.
    after_resuming_.emplace_back([this, caller, call] { dispatch(caller, call); });
    return;
  }
  if (call.all) return stop_all(caller, call.terms);
  if (!is_running && slices_.vacancies().close(owned.uid, owned.name)) {
    wake();
    return caller->reply(Done{{fmt::format("the room that was kept for {} is free", owned.name)}});
  }
  stop(*caller, owned_slice(*caller, call.name), call.terms,
       std::bind_front(&Caller::reply, caller));
}

// The queue goes first, or its jobs would start in the room of those that are stopped.
void Agent::stop_all(const CallerPtr& caller, const protocol::StopTerms& terms) {
  const uid_t uid = caller->peer().uid;
  admission_.withdraw(uid, std::nullopt);
  slices_.vacancies().close_if([&](const Vacancy& vacancy) { return vacancy.slice.uid == uid; });
  wake();

  struct Progress {
    std::set<SliceId> left;
    Done done;
    std::optional<protocol::Failure> failure;
  };
  const auto progress = std::make_shared<Progress>();
  for (RunningSlice& running : slices_) {
    if (running.slice().uid != uid || running.slice().is_a_schedulers()) continue;
    progress->left.insert(running.slice().id);
    stop(*caller, running, terms, [caller, progress, id = running.slice().id](const Reply& reply) {
      if (progress->left.erase(id) == 0) return;
      if (const auto* done = std::get_if<Done>(&reply)) {
        std::ranges::copy(done->notes, std::back_inserter(progress->done.notes));
      } else {
        progress->failure = std::get<protocol::Failure>(reply);
      }
      if (!progress->left.empty()) return;
      progress->failure ? caller->reply(*progress->failure) : caller->reply(progress->done);
    });
  }
  if (progress->left.empty()) caller->reply(Done{});
}

void Agent::stop(const Caller& caller, RunningSlice& running, const protocol::StopTerms& terms,
                 const Answer& answer) {
  log("{}: stopping, for {}", running.slice().name, names_.of(caller.peer().uid));
  const auto on_stopped = [this, answer, slice = running.slice()](
                              const Failure& failure, const std::vector<std::string>& notes) {
    failure ? answer(protocol::Failure::from(*failure)) : reply_to_stop(answer, slice, {notes});
  };
  stopper_.stop(running, on_stopped, terms);
}

void Agent::reply_to_stop(const Answer& answer, const Slice& slice, Done done) {
  if (!slice.ends_with_its_command()) {
    done.notes.emplace_back(
        "its processes have ended; the slice stays until its scheduler releases it");
    return answer(done);
  }
  const protocol::Failure kept{
      Code::kDenied,
      fmt::format("{} has a process on the GPU that is not its owner's to signal", slice.name),
      "see 'gpuslice ls --json' for its PID"};
  reply_when_freed(answer, slice.id, done, kept);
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
  // The driver may not count what a job held before its cap, so a whole GPU does not gain one.
  const DriverCap setting = config_.target().driver_cap;
  const bool is_uncapped =
      setting != DriverCap::kOff && slice.enforced() && slice.whole && !slice.cgroup;
  if (is_uncapped && setting == DriverCap::kRequired) {
    throw Error(
        Code::kInvalid,
        fmt::format("{} has its GPU whole, and cannot gain the driver's cap, which is required",
                    slice.name),
        "start it again, with --memory");
  }
  resizer_.submit({.slice = slice.id,
                   .change = {call.memory, call.compute},
                   .is_wanted = [caller] { return caller->is_connected(); },
                   .done =
                       [this, caller, is_uncapped, id = slice.id](const Failure& failure,
                                                                  std::vector<std::string> notes) {
                         if (failure) return caller->fail(*failure);
                         if (is_uncapped)
                           notes.emplace_back("the driver does not cap it, since it started whole");
                         reply_when_in_force(caller, id, Occasion::Kind::kChange, Done{notes});
                       }});
}

void Agent::serve(const CallerPtr& caller, const Suspend& call) {
  suspender_.suspend(owned_slice(*caller, call.name), caller);
}

void Agent::serve(const CallerPtr& caller, const Resume& call) {
  suspender_.resume(owned_slice(*caller, call.name), call.wait, caller);
}

void Agent::serve(const CallerPtr& caller, const Query& call) {
  const std::optional<std::string> name =
      call.name ? std::optional(printable(*call.name)) : std::nullopt;
  Status status;
  const std::vector<GpuState> gpu_states = name ? std::vector<GpuState>() : survey_.gpu_states();
  for (const RunningSlice& running : slices_) {
    if (name && running.slice().name != name) continue;
    SliceStatus& slice =
        status.slices.emplace_back(report_slice(running, gpus_, names_, gpu_states));
    slice.waiting_for = suspender_.what_keeps(running);
    if (running.slice().suspendable) {
      slice.idle_seconds =
          std::chrono::duration<double>(running.residence.idle_time(loop_.now())).count();
    }
  }
  for (const Vacancy& vacancy : slices_.vacancies()) {
    if (name && vacancy.slice.name != name) continue;
    status.slices.push_back(report_vacancy(vacancy, gpus_, names_, loop_));
  }
  for (const SliceStatus& slice : history_.slices()) {
    if (call.ended_too && (!name || slice.name == name)) status.slices.push_back(slice);
  }
  if (!name) {
    status.gpus = report_gpus(gpus_, survey_, enforcers_, slices_);
    status.missing_gpus = gpus_.missing();
    admission_.report(status);
    status.users = accounts_.since_start();
  }
  if (!is_administrator(*caller) && !config_.governing().show_arguments) {
    hide_arguments(status, caller->peer().uid, names_);
  }
  caller->reply(std::move(status));
}

void Agent::serve(const CallerPtr& caller, const protocol::SetDrained& call) {
  constexpr std::size_t kLongestReason = 256;
  require_administrator(*caller, "take a GPU out of service, or put it back");
  if (!call.reason && drains_.has({call.gpu})) {  // by its UUID, since it may have been taken out
    drains_.set({call.gpu}, std::nullopt);
    wake();
    return caller->reply(Done{{call.gpu + " is no longer drained"}});
  }
  if (call.reason.value_or("").size() > kLongestReason) {
    throw Error(Code::kInvalid, fmt::format("the reason is longer than {} bytes", kLongestReason));
  }
  const std::vector<GpuState> gpu_states = survey_.gpu_states();
  // A GPU in MIG mode is drained under its own UUID, which covers the instances that it has later.
  const std::vector<const GpuState*> instances = instances_of(call.gpu, gpu_states);
  GpuState gpu =
      *(instances.empty() ? select_gpus({.gpus = {call.gpu}}, gpu_states) : instances).front();
  if (!instances.empty()) {
    gpu.gpu = std::exchange(gpu.parent, std::nullopt).value_or(gpu.gpu);
    gpu.index.instance.reset();
  }
  if (!call.reason && gpu.parent && drains_.has(*gpu.parent)) {
    throw Error(Code::kInvalid, fmt::format("all of GPU {} is drained", gpu.index.gpu),
                fmt::format("run 'gpuslice undrain {}'", gpu.index.gpu));
  }
  if (!call.reason && gpu.is_excluded) {
    throw Error(Code::kInvalid, fmt::format("the configuration leaves GPU {} out", gpu.index),
                "remove it from excludeGpus");
  }
  const auto reason = call.reason ? std::optional(printable(*call.reason)) : std::nullopt;
  drains_.set(gpu.gpu, reason);
  const std::string news =
      reason ? fmt::format("GPU {} ({}) is drained: {}", gpu.index, gpu.gpu.text, *reason)
             : fmt::format("GPU {} is in service", gpu.index);
  log_line(news);
  wake();
  caller->reply(Done{{news}});
}

void Agent::serve(const CallerPtr& caller, const protocol::AskUsage& call) {
  accounts_.sum(
      call, [caller] { return caller->is_connected(); },
      [caller](const Failure& failure, const UsageReport& report) {
        failure ? caller->fail(*failure) : caller->reply(report);
      });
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
