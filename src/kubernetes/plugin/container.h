// What goes into a pod's container: its GPUs, and what puts it in its slice.
#pragma once

#include "kubernetes/common/node.h"
#include "kubernetes/plugin/booking.h"

namespace gpuslice::kubernetes {

struct Allocation {
  Entry entry;
  std::vector<std::string> cdi_devices;
  std::map<std::string, std::string> annotations;
  std::map<std::string, std::string> device_nodes;  // the host's path for each of the container's
};

// `slice_link` must lead to the slice's directory by the time that the container starts.
Allocation allocation_for(const Node& node, const Catalogue& catalogue, const Booking& booking,
                          const std::string& slice_link);

}  // namespace gpuslice::kubernetes
