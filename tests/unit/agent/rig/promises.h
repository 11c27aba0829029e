#pragma once

namespace gpuslice::rig {

class Machine;

// What must hold at every moment, whatever has gone wrong. It goes by what the jobs have been told
// and what the fake GPUs hold, not by the agent's figures, and throws if a promise is broken.
void check_promises(Machine& machine);

}  // namespace gpuslice::rig
