// Finding the agent, and starting one on demand.
#pragma once

#include "client/connection.h"

namespace gpuslice {

enum class StartAgent { kIfNeeded, kNever };

// Throws Error(kUnavailable) if there is no agent, or whatever kept one from starting. One that is
// starting may have to wake the GPUs, and gets the time for that beyond the deadline.
Connection reach_agent(const StateDirectory& state, StartAgent start, Deadline deadline);

// An agent that was started on demand has the hard limits of the command that started it, and they
// would bind every later job. If this process can give it higher ones, this replaces the agent,
// which no job notices. The result is a connection to whichever agent is then running.
Connection reach_uncramped_agent(const StateDirectory& state, StartAgent start, Deadline deadline);

}  // namespace gpuslice
