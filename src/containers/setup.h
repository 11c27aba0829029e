// The files by which engines learn of gpuslice: CDI specs, and a hook for Enroot if that is there.
#pragma once

#include <string>
#include <vector>

namespace gpuslice::containers {

// Both can be repeated, and return the paths that they wrote or removed.
std::vector<std::string> set_up();
std::vector<std::string> remove_setup();

// Where Enroot runs the hook from, or would. None if Enroot is not installed.
std::vector<std::string> enroot_hook_paths();

}  // namespace gpuslice::containers
