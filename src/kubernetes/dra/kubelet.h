// kubelet's side of a DRA driver.
#pragma once

#include <memory>

#include "kubernetes/common/node.h"
#include "kubernetes/dra/claim.h"

namespace gpuslice::kubernetes::dra {

// Answers kubelet's calls, on any thread and several at once. An Error becomes an event on the pod,
// and kubelet tries again.
class Preparer {
 public:
  virtual void note_registration() = 0;
  // Once for all of the claim's containers and pods, and again after a reboot. It may wait for room
  // until the deadline.
  virtual Claim prepare(const ClaimId& id, Deadline deadline) = 0;
  // When the last of its pods has ended. The claim need not have been prepared.
  virtual void unprepare(const ClaimId& id) = 0;

 protected:
  ~Preparer() = default;
};

// Destroying it waits for calls in progress.
class Endpoint {
 public:
  Endpoint(const Node& node, Preparer& preparer);
  ~Endpoint();

  // Call it regularly. kubelet finds the socket by itself.
  void listen();

 private:
  struct Services;
  std::unique_ptr<Services> services_;
};

}  // namespace gpuslice::kubernetes::dra
