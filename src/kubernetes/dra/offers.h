// How much of each GPU the scheduler may hand out. Whatever it places within that, place() accepts.
#pragma once

#include "kubernetes/dra/claim.h"

namespace gpuslice::kubernetes::dra {

inline constexpr Compute kOnePercent = kWholeGpu / 100;
// A context alone takes a few hundred MiB.
inline constexpr Bytes kLeastMemory = 512 * kMiB;

// The scheduler takes what claims hold from these amounts, so they include it.
struct GpuOffer {
  GpuStatus gpu;
  std::string problem;  // why none of it is on offer
  Bytes memory = 0;
  // What a request that names no memory consumes. It is more than `memory`, and so never fits,
  // while the agent would not give the GPU whole.
  Bytes whole_memory = 0;
  int percent = 0;       // of its compute
  int shares = 0;        // how many
  bool has_mps = false;  // A claim may ask for mode overlap.
};

// `claims` are those that have a slice or are getting one. Other slices' room is withheld.
std::vector<GpuOffer> make_offers(const Config& config, const Status& status,
                                  const std::vector<Claim>& claims);

}  // namespace gpuslice::kubernetes::dra
