#pragma once

#include "kubernetes/common/node.h"

namespace gpuslice::kubernetes {

// Offers the agent's GPUs to kubelet until SIGTERM. Pods keep their slices when it ends.
void run_plugin(const Node& node);

}  // namespace gpuslice::kubernetes
