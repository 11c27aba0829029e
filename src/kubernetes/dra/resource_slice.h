// A node's offers, as the one ResourceSlice of its pool.
#pragma once

#include "kubernetes/dra/offers.h"

namespace gpuslice::kubernetes::dra {

struct Pool {
  std::string node;
  std::string node_uid;
  int kubernetes_minor = 0;  // 36 for 1.36; 0 if unknown

  std::string slice_name() const;
};

// JSON, for a server-side apply. A GPU that has a problem is left out.
std::string resource_slice(const Pool& pool, const std::vector<GpuOffer>& offers);

// A device's name is its GPU's UUID in lower case. So it means the same GPU after a reboot, however
// they are numbered then. Nothing for a device that is no GPU.
std::optional<GpuUuid> gpu_named(const std::string& device);

}  // namespace gpuslice::kubernetes::dra
