// Which of the processes that NVML lists is this one.
//
// Depending on the driver, NVML gives a container the host's PIDs, which it does not know, or its
// own; under gVisor it gives all processes one PID, and the sum of their memory. So no PID is
// believed, not even the agent's word or our own, until NVML has listed it on the GPU where this
// process has a context.
#pragma once

#include <optional>

#include "quota/listing.h"

namespace gpuslice::quota {

// One thread at a time.
class Identity {
 public:
  // Call with a GPU's listings from just before and after this process's first context there, and
  // with what it had on that GPU already.
  void learn(const Listing& before, const Listing& after, std::uint64_t held, bool under_mps);

  // For when that found nobody: settles for a PID that is vouched for, if the listing has it.
  void learn_late(const Listing& listing) { learn(listing, listing, 0, false); }

  // What this process holds on a GPU where it has a context; if it could be one of several, the
  // least that any of them holds. A zero is passed on. Rules out those that have gone or that a
  // sibling has claimed.
  std::optional<std::uint64_t> usage(const Listing& listing);

  std::optional<std::uint32_t> pid() const {
    return candidates_.size() == 1 ? std::optional(candidates_[0]) : std::nullopt;
  }
  bool has_candidates() const { return !candidates_.empty(); }

 private:
  Buffer<std::uint32_t> candidates_;
  bool is_ours_alone_ = false;  // Otherwise a PID that is listed twice may stand for others too.
};

}  // namespace gpuslice::quota
