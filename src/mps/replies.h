// What a daemon can say, whichever protocol it says it in.
#pragma once

#include <sys/types.h>

#include <string_view>
#include <vector>

#include "base/units.h"

namespace gpuslice::mps {

// What came of calling on a daemon. Only kAbsent and kHung are reasons to replace it.
enum class Presence {
  kAnswers,
  kAbsent,          // The control program says that there is none.
  kBusy,            // It dropped the call, as it does while another front end is connected.
  kStartingServer,  // It answers nothing until that server is up, or has failed.
  kHung,            // It is silent, and no server accounts for that.
  kUnasked,         // The control program could not be loaded, or was killed.
};

constexpr bool is_alive(Presence presence) {
  return presence == Presence::kAnswers || presence == Presence::kBusy ||
         presence == Presence::kStartingServer;
}

struct Server {
  enum class State { kUnknown, kInitializing, kActive, kFault };  // Older drivers do not tell.

  pid_t pid = 0;  // in the daemon's PID namespace, as are the clients
  State state = State::kUnknown;
  std::vector<pid_t> clients;  // 0 for each that is outside that namespace
};

constexpr std::string_view name_of(Server::State state) {
  constexpr std::string_view kNames[] = {"unknown", "initializing", "active", "fault"};
  return kNames[static_cast<int>(state)];
}

enum class Termination {
  kTerminated,  // It is now safe to kill the process.
  kNotAClient,  // The client or its server has gone already.
  kRefused,     // Its work may still be in flight.
  kHung,        // No reply. The daemon may never answer again.
};

// MPS reports a limit rounded down, so that 1044M reads back as 1G.
struct MemoryLimit {
  Bytes at_least = 0;
  Bytes step = 1;

  bool could_be(Bytes limit) const { return limit >= at_least && limit - at_least < step; }
};

enum class Priority { kNormal = 0, kBelowNormal = 1 };

constexpr std::string_view name_of(Priority priority) {
  return priority == Priority::kNormal ? "normal" : "below-normal";
}

}  // namespace gpuslice::mps
