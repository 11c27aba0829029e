#pragma once

#include <optional>
#include <string>

#include "base/deadline.h"
#include "base/fd.h"
#include "protocol/messages.h"
#include "protocol/state_directory.h"

namespace gpuslice {

enum class StartAgent { kIfNeeded, kNever };

// One call to the agent. It raises no SIGPIPE and touches no signal's disposition.
class Connection {
 public:
  // Throws Error(kUnavailable) if there is no agent, or whatever kept one from starting. One that
  // is starting may have to wake the GPUs, and gets the time for that beyond the deadline.
  Connection(const StateDirectory& state, StartAgent start, Deadline deadline);

  // How long was spent waiting for the agent to start.
  Milliseconds agents_start() const { return agents_start_; }

  // An agent that hangs up may have said why, so that is for receive() to find.
  void send(const protocol::Call& call, Deadline deadline);
  // Nothing if the agent has gone away.
  std::optional<protocol::Reply> receive(Deadline deadline);

 private:
  std::string name_;
  Fd socket_;
  Milliseconds agents_start_{};
  std::string received_;
};

}  // namespace gpuslice
