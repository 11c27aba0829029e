// What goes into a container to put it in its slice.
#pragma once

#include "kubernetes/common/node.h"
#include "kubernetes/plugin/booking.h"

namespace gpuslice::kubernetes {

struct Mount {
  std::string container_path;
  std::string host_path;
  bool read_only = true;
};

struct Entry {
  std::map<std::string, std::string> variables;
  std::vector<Mount> mounts;
};

// Copies the quota library to where the host can mount it. Throws unless it can be loaded there.
void install_library(const Node& node);

// `slice_link` must lead to the slice's directory by the time that the container starts.
Entry fit_out(const Node& node, const Catalogue& catalogue, const Booking& booking,
              const std::string& slice_link);

}  // namespace gpuslice::kubernetes
