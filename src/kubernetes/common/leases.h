// Asking the agent for pods' slices, and giving them back.
#pragma once

#include "client/client.h"
#include "kubernetes/common/offering.h"

namespace gpuslice::kubernetes {

inline constexpr Milliseconds kAgentTimeout = 5s;

// Throws like require_settled.
protocol::Configuration configuration_in_force(const Client& agent);

// Client::acquire, with advice that suits somebody who has only a pod.
Slice acquire_for_pod(const Client& agent, const Request& request);

// For a lease of which there is no record. A container can outlive that: if its pod was deleted by
// force, or --directory changed.
void release_unless_in_use(const Client& agent, const std::string& key);

}  // namespace gpuslice::kubernetes
