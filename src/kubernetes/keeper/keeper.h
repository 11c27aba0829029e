#pragma once

#include <optional>

#include "kubernetes/common/node.h"

namespace gpuslice::kubernetes {

// Starts MPS daemons for the agent (see mps/keeper.h) until SIGTERM. If the agent and the plugin
// then end too, gpuslice is being uninstalled, and this puts the node back as it was.
//
// `own_shm` is a directory that exists only to be the daemons' /dev/shm. It is opened to every
// user, and emptied at the end.
void run_keeper(const Node& node, const std::optional<std::string>& own_shm);

}  // namespace gpuslice::kubernetes
