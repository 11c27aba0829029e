// The rules by which both the device plugin and the DRA driver offer only what the agent has in
// force.
#pragma once

#include "config/config.h"
#include "protocol/messages.h"

namespace gpuslice::kubernetes {

// Both give their leases keys that begin so. Each thus frees what the other has left behind.
inline constexpr std::string_view kLeasePrefix = "kubernetes/";

inline bool is_a_pods(const SliceStatus& slice) {
  return slice.lease && slice.lease->starts_with(kLeasePrefix);
}

// Throws Error(kUnavailable) unless one configuration is in force, and is staying.
void require_settled(const protocol::Configuration& configuration);

// Why the GPU takes no new pods of that mode; empty if it does.
std::string why_withdrawn(const GpuStatus& gpu, Mode mode);

// Why the agent is sure to refuse every slice there that has a cap; empty if it is not.
std::string why_no_capped_slices(const GpuStatus& gpu, const Config& config);

// The driver's control nodes, not all of which need exist, and that GPU's own.
std::vector<std::string> device_nodes_of(const GpuStatus& gpu);

}  // namespace gpuslice::kubernetes
