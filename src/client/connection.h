#pragma once

#include <optional>
#include <string>

#include "base/deadline.h"
#include "base/fd.h"
#include "protocol/messages.h"
#include "protocol/state_directory.h"

namespace gpuslice {

// Whether this process is in a user namespace other than the first, where root is really root.
bool in_user_namespace();

// One call to the agent. It raises no SIGPIPE and touches no signal's disposition.
class Connection {
 public:
  // Nothing if no agent listens there. Throws Error(kDenied) if it is another user's, but not
  // root's.
  static std::optional<Connection> open(const StateDirectory& state, Deadline deadline);
  // Over a socket that needs no such check, because we started what is at its other end.
  Connection(const StateDirectory& state, Fd socket)
      : name_(state.path()), socket_(std::move(socket)) {}

  // Nothing where the kernel does not say, or the agent is outside our PID namespace.
  std::optional<pid_t> agents_pid() const;

  // An agent that hangs up may have said why, so that is for receive() to find.
  void send(const protocol::Call& call, Deadline deadline);
  // Whether anything comes by the deadline, a hang-up included.
  bool hears_by(Deadline deadline) const;
  // Nothing if the agent has gone away. Throws Error(kTimeout) at the deadline.
  std::optional<protocol::Reply> receive(Deadline deadline);

 private:
  [[noreturn]] void throw_silent() const;

  std::string name_;
  Fd socket_;
  std::string received_;
};

}  // namespace gpuslice
