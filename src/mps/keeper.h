// Starting daemons in another container.
//
// A runtime ends a container by killing its whole cgroup and discarding its root filesystem, so a
// daemon that must outlive the agent's container cannot be started there. A keeper is a process in
// a container of its own that does nothing but start daemons on request. It needs the host's PID
// namespace, and the pipe and log directories at the agent's paths.
#pragma once

#include <string>

#include "base/spawn.h"

namespace gpuslice::mps {

// Names a keeper's socket. Where it is set, every daemon is started there.
inline constexpr const char* kKeeperVariable = "GPUSLICE_MPS_KEEPER";

// Throws an Error(kMps) unless this process has what it needs to start a daemon. With a keeper, the
// server is for the keeper to find.
void require_programs();

// Like run(), but the keeper runs its own control program, in its own environment but for the
// command's CUDA_ variables. Waits for a keeper that is not there yet, then throws Error(kMps).
Outcome run_in_keeper(const std::string& socket, const Command& command, Deadline deadline);

// The keeper's side of one connection. Throws if the caller is another user, or makes no sense.
void serve_as_keeper(const Fd& connection);

}  // namespace gpuslice::mps
