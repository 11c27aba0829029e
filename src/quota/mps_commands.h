// Keeps a job's nvidia-cuda-mps-control from changing a daemon that other jobs depend on.
//
// The wrappers of HPC codes set limits at their start and send `quit` at their end. A daemon obeys
// whoever runs as its user, so such commands are taken out on their way into the front end.
#pragma once

#include <span>

namespace gpuslice::quota {

// Call in the front end, before its main(). From then on it is given only the commands that leave
// the daemon as it is. Each of the others gets a warning, which calls the daemon `whose`.
void withhold_changes(std::span<char*> arguments, const char* whose);

}  // namespace gpuslice::quota
