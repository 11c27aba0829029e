#pragma once

#include "kubernetes/common/node.h"

namespace gpuslice::kubernetes::dra {

struct Options {
  std::string service_account = "/var/run/secrets/kubernetes.io/serviceaccount";
  int oldest_scheduler = INT_MAX;  // its minor version, if that may be less than the API server's
};

// Publishes the agent's GPUs and prepares claims on them, until SIGTERM. Pods keep their slices
// when it ends.
void run_driver(const Node& node, const Options& options);

}  // namespace gpuslice::kubernetes::dra
