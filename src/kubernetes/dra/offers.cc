#include "kubernetes/dra/offers.h"

#include "kubernetes/common/offering.h"

namespace gpuslice::kubernetes::dra {
namespace {

// Any share may turn out to be a client of MPS, and every driver takes this many.
constexpr int kMostShares = 48;
// What is usable drifts by a few MiB as the MPS server and other programs grow. The last claim that
// the scheduler fits must still fit then, and each drift should not be a write to the API server.
constexpr Bytes kMemoryMargin = 32 * kMiB;
constexpr Bytes kMemoryStep = 64 * kMiB;

Bytes steady(Bytes memory) {
  return std::max<Bytes>(0, memory - kMemoryMargin) / kMemoryStep * kMemoryStep;
}

const Share* whole_share_of(const GpuUuid& gpu, const std::vector<Claim>& claims) {
  for (const Claim& claim : claims) {
    const auto found = std::ranges::find(claim.shares, gpu, &Share::gpu);
    if (found != claim.shares.end() && claim.takes_whole_gpus()) return &*found;
  }
  return nullptr;
}

GpuOffer offer_of(const GpuStatus& gpu, Mode mode, const std::vector<const SliceStatus*>& others) {
  Bytes memory = gpu.memory_usable;
  Compute compute = kWholeGpu;
  const int most_shares = gpu.mig ? std::min(kMostShares, gpu.mig->mps_clients) : kMostShares;
  int shares = most_shares;
  for (const SliceStatus* slice : others) {
    const auto grant = std::ranges::find(slice->gpus, gpu.uuid, &GrantStatus::uuid);
    if (grant == slice->gpus.end()) continue;
    memory -= std::max(grant->memory_limit, grant->memory_used);
    compute -= grant->compute_limit.value_or(Percent{}).compute;
    shares -= slice->mode == Mode::kOverlap ? slice->processes : 1;
  }
  const bool can_be_whole = shares == most_shares && gpu.memory_unmanaged <= gpu.memory_total / 4;
  GpuOffer offer{.gpu = gpu,
                 .problem = why_withdrawn(gpu, mode),
                 .memory = steady(memory),
                 .whole_memory = can_be_whole ? steady(memory) : gpu.memory_total / kMiB * kMiB,
                 .percent = compute / kOnePercent,
                 .shares = shares};
  if (offer.problem.empty() && (offer.memory <= kLeastMemory || offer.percent < 1 || shares < 1)) {
    offer.problem = "jobs that are no claim's leave no room on it";
  }
  return offer;
}

}  // namespace

std::vector<GpuOffer> make_offers(const Config& config, const Status& status,
                                  const std::vector<Claim>& claims) {
  std::set<std::string> keys;
  for (const Claim& claim : claims) keys.insert(claim.key());
  std::vector<const SliceStatus*> others;
  for (const SliceStatus& slice : status.slices) {
    const bool holds_room = slice.state != SliceState::kSuspended;
    if (holds_room && !keys.contains(slice.lease.value_or(""))) others.push_back(&slice);
  }

  std::vector<GpuOffer> offers;
  for (const GpuStatus& gpu : status.gpus) {
    const bool has_mps = has_mps_for_claims(config);
    GpuOffer& offer =
        offers.emplace_back(offer_of(gpu, has_mps ? Mode::kOverlap : Mode::kIsolated, others));
    offer.has_mps = has_mps;
    if (offer.problem.empty()) offer.problem = why_no_capped_slices(gpu, config);
    // A whole GPU loses its MPS server, and its job's memory is listed as outside gpuslice. Neither
    // is a change in what the scheduler has to count.
    if (const Share* whole = whole_share_of(gpu.uuid, claims)) {
      offer.problem = why_withdrawn(gpu, Mode::kIsolated);
      offer.memory = offer.whole_memory = whole->memory;
      offer.percent = std::max(offer.percent, 1);
      offer.shares = std::max(offer.shares, 1);
    }
  }
  return offers;
}

}  // namespace gpuslice::kubernetes::dra
