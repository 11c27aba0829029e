// Keeps the node's ResourceSlice as the offers are, with few calls and no watch.
#pragma once

#include <atomic>

#include "kubernetes/dra/api_server.h"

namespace gpuslice::kubernetes::dra {

class Publisher {
 public:
  Publisher(const ApiServer& api, int oldest_scheduler)
      : api_(api), oldest_scheduler_(oldest_scheduler) {}

  // For any thread. Nothing is published before it, since no claim could be prepared.
  void note_registration() { ++registrations_; }

  // Call it regularly, from one thread. It throws for as long as the last attempt has failed.
  void publish(const std::vector<GpuOffer>& offers);

 private:
  void apply(const std::vector<GpuOffer>& offers);

  const ApiServer& api_;
  int oldest_scheduler_;  // the minor version that the layout has to suit
  std::atomic<int> registrations_ = 0;
  int registrations_seen_ = 0;

  std::optional<Pool> pool_;
  bool can_share_ = false;  // the cluster is known to have consumable capacity
  std::string applied_;
  std::optional<Error> failure_;
  Milliseconds pause_{0};
  Deadline next_attempt_{0ms};
};

}  // namespace gpuslice::kubernetes::dra
