// The hooks by which engines put a container into a slice.
#pragma once

#include "containers/oci.h"
#include "protocol/state_directory.h"
#include "slices/request.h"

namespace gpuslice::containers {

// Takes a slice that ends with the container's first process, and mounts it there. `request` has
// the options that the user gave. See mount_into() for what becomes of this process.
void give_slice(const OciContainer& container, Request request, const StateDirectory& state);

// For Enroot: the lines of an fstab that mount the slice which this process is in, if there is one.
std::string enroot_fstab();

}  // namespace gpuslice::containers
