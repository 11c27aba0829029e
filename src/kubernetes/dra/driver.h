#pragma once

#include "kubernetes/common/node.h"

namespace gpuslice::kubernetes::dra {

// Publishes the agent's GPUs and prepares claims on them, until SIGTERM. Pods keep their slices
// when it ends. `service_account` is the directory of the pod's credentials.
void run_driver(const Node& node, const std::string& service_account);

}  // namespace gpuslice::kubernetes::dra
