// The two APIs of kubelet's that a device plugin uses.
#pragma once

#include <memory>

#include "kubernetes/plugin/container.h"
#include "kubernetes/plugin/inventory.h"

namespace gpuslice::kubernetes {

// Answers kubelet's calls, on any thread and several at once. An Error becomes the call's failure.
class Allocator {
 public:
  // A failure would be the pod's.
  virtual Ids prefer(const DeviceIds& available, const Ids& required, int size) = 0;
  // Once for a container. It holds up every admission on the node, and a failure is final.
  virtual Allocation allocate(const DeviceIds& device_ids) = 0;
  // Before each start of a container. After a failure kubelet tries again.
  virtual void prepare(const DeviceIds& device_ids) = 0;

 protected:
  ~Allocator() = default;
};

// The device plugin for one resource. Destroying it waits for calls in progress.
class Endpoint {
 public:
  Endpoint(const Node& node, const std::string& resource, Allocator& allocator);
  ~Endpoint();

  // Call it regularly: it also listens and registers, again whenever kubelet has lost touch.
  // Throws while kubelet cannot be reached.
  void advertise(const Devices& devices);

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

struct Holder {
  std::string pod_namespace;
  std::string pod;
  std::string container;

  bool operator==(const Holder&) const = default;
};
using Holders = std::map<DeviceIds, Holder>;

// Who holds what. It leaves out init containers, and may be empty just after kubelet has started.
// Throws Error(kUnavailable).
Holders list_holders(const Node& node);

// The UID of the pod that has these, which only kubelet's checkpoint tells. Empty if it does not.
std::string pod_with(const DeviceIds& device_ids, const Node& node);

}  // namespace gpuslice::kubernetes
