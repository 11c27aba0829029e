// Which device IDs are advertised, and which of them a container should get.
#pragma once

#include "kubernetes/plugin/booking.h"

namespace gpuslice::kubernetes {

using Devices = std::map<std::string, bool>;       // whether each ID is healthy
using Inventory = std::map<std::string, Devices>;  // by resource

// The scheduler takes what pods hold from the number of healthy IDs, so those are the IDs that are
// held, whatever they stood for then, and as many more as fit in the room that is left. The rest
// are unhealthy. `others` are slices that are no pod's.
//
// A container with no cap may take all of its GPU's memory, so it shares only with its own kind.
//
// A resource that is no longer offered stays while any of it is held, because kubelet needs its
// plugin in order to restart a container.
Inventory take_inventory(const Catalogue& catalogue, const std::vector<Booking>& held,
                         const std::vector<SliceStatus>& others);

// `size` IDs: all of `required`, and the rest from `available`. Fewer only if there are no more.
Ids prefer(const Resource& resource, const Ids& available, const Ids& required, int size);

}  // namespace gpuslice::kubernetes
