#pragma once

#include "agent/enforce/enforcer.h"
#include "mps/daemon.h"

namespace gpuslice {

// Under MPS, a client that dies with work in flight can hang or corrupt the others. So before any
// signal that would kill a client, this asks the daemon to end that client's work.
Drain drain_through(const mps::Daemon& daemon, const std::string& slice_name);

}  // namespace gpuslice
