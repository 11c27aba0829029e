// Mounting into a container from outside it.
#pragma once

#include "containers/oci.h"
#include "entry/entry.h"

namespace gpuslice::containers {

// The process must have one thread. It is left inside the container's root, and should then exit.
void mount_into(const OciContainer& container, std::vector<Mount> mounts);

}  // namespace gpuslice::containers
