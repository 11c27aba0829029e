// The thread that carries out the agent's orders: it moves this process off its GPUs, and back.
//
// It calls the driver's checkpoint functions on its own PID. That needs no right over another
// process, works in any PID namespace, and spares the agent a cuInit.
#pragma once

#include "ledger/terms.h"

namespace gpuslice::quota::mover {

// For a process that has joined its ledger and is about to start the driver. It returns when the
// job may run.
void await_room(const ledger::Terms& terms);

// Once the driver has started, with no lock held. It does nothing unless the job is suspendable.
void start(const ledger::Terms& terms);

// In the child of a fork. Async-signal-safe.
void forked();

}  // namespace gpuslice::quota::mover
