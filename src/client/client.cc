#include "client/client.h"

namespace gpuslice {

using namespace protocol;

template <typename Answer>
Answer Client::ask(const std::function<Call()>& make_call, Deadline deadline,
                   const OnWaiting& on_waiting) const {
  constexpr int kMostHangUps = 5;  // in a row: more, and it may be this call that kills the agent
  const auto connect = [&] { return Connection(state_, start_, deadline.within(kTimeout)); };
  bool was_queued = false;
  for (int hang_ups = 0; hang_ups < kMostHangUps; ++hang_ups) {
    // A request that has been queued outlasts an upgrade of the agent, however long that takes.
    const Milliseconds left = deadline.left();
    Connection connection = was_queued ? when_available(deadline, connect) : connect();
    deadline = Deadline(std::min(left, deadline.left() + connection.agents_start()));
    connection.send(make_call(), deadline);
    while (auto reply = connection.receive(deadline)) {
      if (auto* answer = std::get_if<Answer>(&*reply)) return std::move(*answer);
      if (const auto* failure = std::get_if<Failure>(&*reply)) throw failure->error();
      const auto* waiting = std::get_if<Waiting>(&*reply);
      if (waiting != nullptr && on_waiting) on_waiting(waiting->reason);
      was_queued = true;
      hang_ups = 0;
    }
  }
  throw Error(Code::kUnavailable, fmt::format("the agent at {} keeps hanging up", state_.path()),
              "see its log");
}

template <typename Answer>
Answer Client::ask(const Call& call, Deadline deadline) const {
  return ask<Answer>([&] { return call; }, deadline, {});
}

Slice Client::acquire(Request request, const OnWaiting& on_waiting) const {
  if (request.key.empty()) {
    request.key = fmt::format("{}@{}", getpid(), Clock::now().time_since_epoch().count());
  }
  validate(request);
  const Deadline timeout(request.wait.value_or(0ms));
  const auto make_call = [&, first = true]() mutable -> Call {
    if (request.wait && !std::exchange(first, false)) request.wait = timeout.left();
    return Acquire{request};
  };
  const Deadline deadline(timeout.left() + kLongestPreparation + kTimeout);
  return ask<Granted>(make_call, deadline, on_waiting).slice;
}

std::optional<Slice> Client::lookup(const std::string& key) const {
  try {
    return ask<Granted>(Lookup{key}).slice;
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
std::vector<std::string> Client::stop(const std::string& name) const {
  lookup({});  // the cheapest call
  return stop(name, Deadline(kLongestStop + kTimeout));
}

std::vector<std::string> Client::stop(const std::string& name, Deadline deadline) const {
  return ask<Done>(Stop{name}, deadline).notes;
}

std::vector<std::string> Client::resize(const Resize& change) const {
  return ask<Done>(change).notes;
}

Status Client::status(const Query& query) const { return ask<Status>(query); }

Configuration Client::configuration(Deadline deadline) const {
  return ask<Configuration>(AskConfiguration{}, deadline);
}

void Client::retire() const { ask<Done>(Retire{}); }

}  // namespace gpuslice
