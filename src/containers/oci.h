// What an OCI runtime tells a hook about the container that it is creating.
#pragma once

#include <cstdio>

#include "base/process.h"
#include "base/spawn.h"

namespace gpuslice::containers {

struct OciContainer {
  std::string id;
  Process leader;    // It has its namespaces and mounts, and has yet to pivot to `root`.
  std::string root;  // in the leader's mount namespace
  std::string name;  // the engine's, or else the start of the ID
  std::vector<std::string> command;
  Credentials user{};  // as this process knows its IDs
  Environment environment;
  std::optional<std::string> options;     // see kOptionsVariable
  std::vector<int> gpu_minors;            // of the /dev/nvidiaN that its configuration lists
  std::vector<std::string> device_nodes;  // all that it lists
  int slices_asked_for = 0;               // by devices, and by mounts
  bool is_restarting = false;             // by Docker's restart policy, and on nobody's command
};

// From the state that the runtime writes to a hook's stdin, and the bundle that it names.
OciContainer read_container(std::FILE* state);

// Gets a line to the user whose container it is, for a hook that is about to fail.
void tell_engine(const std::string& line);

}  // namespace gpuslice::containers
