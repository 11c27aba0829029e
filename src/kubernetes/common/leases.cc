#include "kubernetes/common/leases.h"

#include "base/log.h"
#include "entry/container.h"

namespace gpuslice::kubernetes {

protocol::Configuration configuration_in_force(const Client& agent) {
  protocol::Configuration configuration = agent.configuration(Deadline(kAgentTimeout));
  require_settled(configuration);
  return configuration;
}

Slice acquire_for_pod(const Client& agent, const Request& request) {
  try {
    return agent.acquire(request);
  } catch (const Error& error) {
    // The agent's other advice is in the words of the command line.
    if (error.cause().starts_with(protocol::kNoDriverCap)) throw;
    const bool is_lasting = error.code() == Code::kInvalid || error.code() == Code::kNotFound;
    throw Error(
        error.code(), error.cause(),
        is_lasting ? "create the pod again" : "the container will start when that has passed");
  }
}

void release_unless_in_use(const Client& agent, const std::string& key) {
  const std::optional<Slice> slice = agent.lookup(key);
  if (!slice || is_mounted(slice->directory)) return;
  log("{}: its container has gone", slice->name);
  agent.release(key);
}

}  // namespace gpuslice::kubernetes
