// A rank cannot tidy up after SIGKILL, and should not have to take over its program's signals. So
// each has a small process beside it, in a session of its own, which leaves the roster in its name.
#pragma once

#include "base/fd.h"
#include "ranks/roster.h"

namespace gpuslice::ranks {

// The hidden subcommand of `gpuslice` that runs watch(), given ROSTER PIPE_DIRECTORY SEAT.
inline constexpr const char* kWatchCommand = "watch-rank";

// The watcher ends after the rank does, or once the rank has left and has shut the result down.
Fd start_watcher(const Roster& roster, const Membership& membership);

void watch(const Roster& roster, const Membership& membership);

}  // namespace gpuslice::ranks
