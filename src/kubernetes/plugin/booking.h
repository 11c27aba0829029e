// What a container was admitted with. It keeps those terms whatever is configured later.
#pragma once

#include <map>
#include <set>

#include "kubernetes/plugin/catalogue.h"

namespace gpuslice::kubernetes {

using Ids = std::set<std::string>;

// Some units of one resource. It is all that kubelet tells a plugin about a container.
struct DeviceIds {
  std::string resource;
  Ids ids;

  bool overlaps(const DeviceIds& other) const;
  auto operator<=>(const DeviceIds&) const = default;
};

struct Booking {
  DeviceIds device_ids;
  Request request;  // for its lease; the key is empty while it has none

  // How many units its slice is made of on each GPU. A slice is one size on all of its GPUs, so
  // that is the fewest that it has on any.
  int units_on_each_gpu() const;
  bool is_enforced() const { return request.lease && request.lease->enforced; }
  bool is_on(const GpuUuid& gpu) const;
};

// Throws Error(kInvalid) if the resource does not allow these IDs together.
Booking make_booking(const Resource& resource, const Ids& ids);

std::map<GpuUuid, std::vector<std::string>> by_gpu(const Ids& ids);

}  // namespace gpuslice::kubernetes
