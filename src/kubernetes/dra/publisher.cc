#include "kubernetes/dra/publisher.h"

namespace gpuslice::kubernetes::dra {
namespace {

constexpr Milliseconds kFirstPause = 500ms;
constexpr Milliseconds kLongestPauseAfterFailure = 8s;
constexpr Milliseconds kLongestPause = 60s;

}  // namespace

// A new kubelet deletes its node's slices, and may do so after it has registered the driver. So an
// unchanged slice is applied again too: soon after a registration, and then less and less often.
// The server stores nothing for that, unless the slice has gone or somebody has edited it.
void Publisher::publish(const std::vector<GpuOffer>& offers) {
  const int registrations = registrations_;
  if (registrations == 0) return;
  if (std::exchange(registrations_seen_, registrations) != registrations) {
    pool_.reset();  // The Node may be a new object of the same name.
    pause_ = 0ms;
    next_attempt_ = Deadline(0ms);
  }
  const bool has_changed = !failure_ && pool_ && resource_slice(*pool_, offers) != applied_;
  if (has_changed || next_attempt_.passed()) {
    try {
      apply(offers);
      failure_.reset();
    } catch (const Error& error) {
      if (!std::exchange(failure_, error)) pause_ = 0ms;
    }
    if (!has_changed || failure_) {
      pause_ =
          std::clamp(2 * pause_, kFirstPause, failure_ ? kLongestPauseAfterFailure : kLongestPause);
      next_attempt_ = Deadline(pause_);
    }
  }
  if (failure_) throw Error(*failure_);
}

void Publisher::apply(const std::vector<GpuOffer>& offers) {
  if (!pool_) {
    // In an upgrade the API server goes before the schedulers, so a newer version does not count.
    Pool pool = api_.identify_pool();
    pool.kubernetes_minor = oldest_scheduler_ = std::min(oldest_scheduler_, pool.kubernetes_minor);
    pool_ = std::move(pool);
  }
  std::string slice = resource_slice(*pool_, offers);
  if (!can_share_ && std::ranges::count(offers, "", &GpuOffer::problem) != 0) {
    api_.require_consumable_capacity(*pool_, slice);
    can_share_ = true;
  }
  api_.apply_slice(*pool_, slice);
  applied_ = std::move(slice);
}

}  // namespace gpuslice::kubernetes::dra
