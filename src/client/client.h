// What every front end uses to talk to the agent. Calls block, and throw the agent's Error. One
// that is cut off because the agent died or restarted is made again. Safe to use from several
// threads.
#pragma once

#include <functional>

#include "base/error.h"
#include "client/reach.h"

namespace gpuslice {

// Makes `call` again while it throws Error(kUnavailable), as it does when there is no agent or the
// agent is too busy, until the deadline.
template <typename Call>
auto when_available(Deadline deadline, const Call& call) {
  for (Milliseconds pause = 10ms;; pause = std::min(2 * pause, 100ms)) {
    try {
      return call();
    } catch (const Error& error) {
      if (error.code() != Code::kUnavailable || deadline.passed()) throw;
    }
    poll(nullptr, 0, deadline.within(pause).poll_timeout());
  }
}

// Whether a request that failed so could succeed unchanged, once the agent is back or a shortage is
// over.
bool may_pass(const Error& error);

// Why a request that may wait has not been granted yet.
struct Delay {
  std::string reason;
  bool is_queued = false;  // If not, the agent is away, silent or too busy to take the request.
};

class Client {
 public:
  using OnDelay = std::function<void(const Delay&)>;

  explicit Client(StateDirectory state = StateDirectory::for_client(),
                  StartAgent start = StartAgent::kIfNeeded)
      : state_(std::move(state)), start_(start) {}

  const StateDirectory& state() const { return state_; }

  // Unless it is a lease, the slice is this process's, and survives exec. A request that has
  // been queued lasts for its whole wait, however long the agent is away meanwhile.
  Slice acquire(Request request, const OnDelay& on_delay = {}) const;
  std::optional<Slice> lookup(const std::string& key) const { return lookup_by({key}); }
  std::optional<Slice> lookup_by(const protocol::Lookup& call) const;
  // Ends a lease, if there is one. The notes say if processes still keep its slice from being
  // freed.
  std::vector<std::string> release(const std::string& key) const;
  void relabel(const std::string& key, const Labels& labels) const;

  // Both return lines for the user to read. The agent carries on with a stop past the deadline.
  std::vector<std::string> stop(const std::string& name) const {
    return stop(protocol::Stop{name});
  }
  std::vector<std::string> stop(const protocol::Stop& call) const;
  std::vector<std::string> stop(const std::string& name, Deadline deadline) const;
  std::vector<std::string> resize(const protocol::Resize& change) const;
  // The agent carries on with a suspension whatever becomes of the caller. A resumption is a
  // request like any other until it has its room.
  std::vector<std::string> suspend(const std::string& name) const;
  std::vector<std::string> resume(protocol::Resume call, const OnDelay& on_delay = {}) const;

  std::vector<std::string> set_drained(const protocol::SetDrained& call) const;

  UsageReport usage(const protocol::AskUsage& question) const;
  Status status(const protocol::Query& query = {}) const;
  protocol::Configuration configuration(Deadline deadline = Deadline(kTimeout)) const;
  void retire() const;

 private:
  // For an answer that needs no waiting. The time that an agent takes to start does not count.
  static constexpr Milliseconds kTimeout = 20s;

  using Reach = Connection (*)(const StateDirectory&, StartAgent, Deadline);

  std::vector<std::string> stop_by(const protocol::Stop& call, Deadline deadline) const;

  template <typename Answer>
  Answer ask(const std::function<protocol::Call()>& make_call, Deadline deadline,
             const OnDelay& on_delay, Reach reach) const;
  template <typename Answer>
  Answer ask(const protocol::Call& call, Deadline deadline = Deadline(kTimeout)) const;
  // For a call that may be queued. `wait` is the call's own, and is kept up to date.
  template <typename Answer>
  Answer queue(const std::function<protocol::Call()>& make_call, std::optional<Milliseconds>& wait,
               const OnDelay& on_delay) const;

  StateDirectory state_;
  StartAgent start_;
};

}  // namespace gpuslice
