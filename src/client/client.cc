#include "client/client.h"

namespace gpuslice {

using namespace protocol;

namespace {

constexpr Milliseconds kLongSilence = 10s;
// A new agent keeps a queued request's place for two seconds, so it must be found well within that.
constexpr Milliseconds kRetryPause = 200ms;

}  // namespace

bool may_pass(const Error& error) {
  // The agent gives this refusal the same code as those that mean "too busy".
  if (error.cause() == kTakenOutOfQueue) return false;
  constexpr Code kPassing[] = {Code::kUnavailable, Code::kTimeout, Code::kSystem, Code::kNoDriver};
  return std::ranges::count(kPassing, error.code()) != 0;
}

template <typename Answer>
Answer Client::ask(const std::function<Call()>& make_call, Deadline deadline,
                   const OnDelay& on_delay, Reach reach) const {
  constexpr int kMostHangUps = 5;  // in a row: more, and it may be this call that kills the agent
  for (int hang_ups = 0; hang_ups < kMostHangUps; ++hang_ups) {
    const Milliseconds left = deadline.left();
    Connection connection = reach(state_, start_, deadline.within(kTimeout));
    deadline = Deadline(left);
    connection.send(make_call(), deadline);
    if (on_delay && !connection.hears_by(deadline.within(kLongSilence))) {
      on_delay({.reason = fmt::format("the agent at {} has not answered yet", state_.path())});
    }
    while (auto reply = connection.receive(deadline)) {
      if (auto* answer = std::get_if<Answer>(&*reply)) return std::move(*answer);
      if (const auto* failure = std::get_if<Failure>(&*reply)) throw failure->error();
      const auto* waiting = std::get_if<Waiting>(&*reply);
      if (waiting != nullptr && on_delay) on_delay({.reason = waiting->reason, .is_queued = true});
      if (waiting != nullptr && waiting->is_moving) {
        deadline = Deadline(std::max(deadline.left(), kLongestMove));
      }
      hang_ups = 0;
    }
  }
  throw Error(Code::kUnavailable, fmt::format("the agent at {} keeps hanging up", state_.path()),
              "see its log");
}

template <typename Answer>
Answer Client::ask(const Call& call, Deadline deadline) const {
  return ask<Answer>([&] { return call; }, deadline, {}, reach_agent);
}

template <typename Answer>
Answer Client::queue(const std::function<Call()>& make_call, std::optional<Milliseconds>& wait,
                     const OnDelay& on_delay) const {
  const Deadline give_up(wait.value_or(0ms));
  const std::function<Call()> next_call = [&, first = true]() mutable {
    if (wait && !std::exchange(first, false)) wait = give_up.left();
    return make_call();
  };
  bool was_queued = false;
  std::string last_reason;
  const auto report = [&](const Delay& delay) {
    was_queued = was_queued || delay.is_queued;
    const bool is_news = std::exchange(last_reason, delay.reason) != delay.reason;
    if (on_delay && wait && is_news) on_delay(delay);
  };
  for (;;) {
    try {
      const Deadline deadline(give_up.left() + kLongestPreparation + kTimeout);
      return ask<Answer>(next_call, deadline, report, reach_uncramped_agent);
    } catch (const Error& error) {
      if (!was_queued || !may_pass(error) || give_up.passed()) throw;
      report({.reason = error.what()});
    }
    poll(nullptr, 0, give_up.within(kRetryPause).poll_timeout());
  }
}

// Every attempt has the same key, by which the next agent knows the request's place, or its slice.
Slice Client::acquire(Request request, const OnDelay& on_delay) const {
  if (request.key.empty()) {
    request.key = fmt::format("{}@{}", getpid(), Clock::now().time_since_epoch().count());
  }
  validate(request);
  request.needs = features_needed_by(request);
  if (!request.needs.empty()) require_features(request.needs, configuration().features);
  return queue<Granted>([&] { return Acquire{request}; }, request.wait, on_delay).slice;
}

std::optional<Slice> Client::lookup_by(const protocol::Lookup& call) const {
  try {
    return ask<Granted>(call).slice;
  } catch (const Error& error) {
    if (error.code() != Code::kNotFound) throw;
    return std::nullopt;
  }
}

std::vector<std::string> Client::release(const std::string& key) const {
  return ask<Done>(Release{key}).notes;
}

void Client::relabel(const std::string& key, const Labels& labels) const {
  ask<Done>(Relabel{key, labels});
}

// The grace may be an hour, which is too long to wait for an agent that answers nothing.
std::vector<std::string> Client::stop(const Stop& call) const {
  if (call.all || call.terms != StopTerms()) {
    require_features({"stop_terms"}, configuration().features);
  } else {
    lookup({});  // the cheapest call
  }
  return stop_by(call, Deadline(kLongestStop + kTimeout));
}

std::vector<std::string> Client::stop(const std::string& name, Deadline deadline) const {
  return stop_by({name}, deadline);
}

std::vector<std::string> Client::stop_by(const Stop& call, Deadline deadline) const {
  int attempts = 0;
  const auto make_call = [&]() -> Call {
    ++attempts;
    return call;
  };
  try {
    return ask<Done>(make_call, deadline, {}, reach_agent).notes;
  } catch (const Error& error) {
    // The agent that took the first call, or its successor, has seen the stop through.
    if (attempts > 1 && error.code() == Code::kNotFound) return {};
    throw;
  }
}

std::vector<std::string> Client::resize(const Resize& change) const {
  return ask<Done>(change).notes;
}

std::vector<std::string> Client::suspend(const std::string& name) const {
  require_features({"suspend"}, configuration().features);
  return ask<Done>(Suspend{name}, Deadline(kLongestMove)).notes;
}

std::vector<std::string> Client::resume(Resume call, const OnDelay& on_delay) const {
  require_features({"suspend"}, configuration().features);
  return queue<Done>([&] { return call; }, call.wait, on_delay).notes;
}

std::vector<std::string> Client::set_drained(const SetDrained& call) const {
  require_features({"drain"}, configuration().features);
  return ask<Done>(call).notes;
}

UsageReport Client::usage(const AskUsage& question) const {
  require_features({"usage"}, configuration().features);
  return ask<UsageReport>(question, Deadline(2min));  // The disk may be cold, and the year busy.
}

Status Client::status(const Query& query) const { return ask<Status>(query); }

Configuration Client::configuration(Deadline deadline) const {
  return ask<Configuration>(AskConfiguration{}, deadline);
}

void Client::retire() const { ask<Done>(Retire{}); }

}  // namespace gpuslice
