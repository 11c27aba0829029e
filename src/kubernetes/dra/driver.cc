// The scheduler decides which claims go on which GPU, and the agent has the last word: a claim is a
// lease, so nothing that is lost or stale here can overbook a GPU. Each round makes the leases, the
// CDI specs and the ResourceSlice agree with the prepared claims again, whatever has happened.
#include "kubernetes/dra/driver.h"

#include <list>

#include "kubernetes/common/gpu_devices.h"
#include "kubernetes/common/leases.h"
#include "kubernetes/common/reporter.h"
#include "kubernetes/dra/kubelet.h"
#include "kubernetes/dra/prepared_claims.h"
#include "kubernetes/dra/publisher.h"

namespace gpuslice::kubernetes::dra {
namespace {

constexpr Milliseconds kSweepInterval = 60s;

// Claims that are waiting for their slices, which must not be taken for strays when they come.
class Arrivals {
 public:
  class Stay {
   public:
    Stay(Arrivals& arrivals, const Claim& claim) : arrivals_(arrivals) {
      const std::lock_guard lock(arrivals_.mutex_);
      place_ = arrivals_.claims_.insert(arrivals_.claims_.end(), claim);
    }
    Stay(const Stay&) = delete;
    ~Stay() {
      const std::lock_guard lock(arrivals_.mutex_);
      arrivals_.claims_.erase(place_);
    }

   private:
    Arrivals& arrivals_;
    std::list<Claim>::iterator place_;
  };

  std::vector<Claim> all() const {
    const std::lock_guard lock(mutex_);
    return {claims_.begin(), claims_.end()};
  }

 private:
  mutable std::mutex mutex_;
  std::list<Claim> claims_;
};

class Driver final : public Preparer {
 public:
  Driver(const Node& node, const Options& options)
      : node_(node),
        agent_(node.state, StartAgent::kNever),
        api_(options.service_account),
        publisher_(api_, options.oldest_scheduler) {}

  void round() {
    std::vector<GpuOffer> offers;
    try {
      offers = hear_from_agent();
    } catch (const Error& error) {
      reporter_.report("agent", fmt::format("nothing is on offer, because {}", error.what()));
    }
    reporter_.attempt("CDI", [&] {
      gpu_devices_.restore();
      prepared_.restore();
    });
    reporter_.attempt("kubelet", [&] { endpoint_.listen(); });
    reporter_.attempt("ResourceSlice", [&] { publisher_.publish(offers); });
  }

  void note_registration() override { publisher_.note_registration(); }

  Claim prepare(const ClaimId& id, Deadline deadline) override {
    const std::optional<std::string> json = api_.find_claim(id);
    const std::optional<Claim> claim = json ? read_claim(*json) : std::nullopt;
    if (!json || !claim) {
      throw Error(Code::kNotFound, "the claim has been deleted or deallocated",
                  "create the pod again");
    }
    // An earlier allocation that kubelet has forgotten may hold the very room that this one needs.
    for (const Claim& earlier : prepared_.all()) {
      if (earlier.id.uid == id.uid && earlier.key() != claim->key()) prepared_.remove(id.uid);
    }
    const Arrivals::Stay stay(arrivals_, *claim);
    // kubelet's next try may be a minute away, and after a reboot the agent is seconds behind.
    const Slice slice =
        when_available(deadline, [&] { return slice_for(*claim, deadline.left()); });
    prepared_.add(*claim, *json, entry_for(slice));
    return *claim;
  }

  // A pod must be able to end while the agent is away. A later round frees the slice then.
  void unprepare(const ClaimId& id) override {
    const std::optional<std::string> key = prepared_.remove(id.uid);
    if (!key) return;
    try {
      agent_.release(*key);
      log("{}: released", id.describe());
    } catch (const Error& error) {
      log("{}: will be released later, since {}", id.describe(), error.cause());
    }
  }

 private:
  Slice slice_for(const Claim& claim, std::optional<Milliseconds> wait) const {
    if (std::optional<Slice> slice = agent_.lookup(claim.key())) return *std::move(slice);
    const protocol::Configuration configuration = configuration_in_force(agent_);
    Request request = request_for(claim, config_of(configuration.settings), agent_.status().gpus);
    request.fingerprint = configuration.fingerprint;
    request.wait = wait;
    Slice slice = acquire_for_pod(agent_, request);
    log("{}: has {}, {}", slice.name, describe(request.demand), name_of(slice.mode));
    return slice;
  }

  Entry entry_for(const Slice& slice) const {
    const Config config = config_of(agent_.configuration(Deadline(kAgentTimeout)).settings);
    const bool wants_shm = config.kubernetes.mount_mps_shm;
    const HostPaths host{.files = node_.files(),
                         .state = node_.state,
                         .slice = slice.directory,
                         .mps_pipe_directory = slice.mps_pipe_directory,
                         .mps_shm = wants_shm ? std::optional(node_.mps_shm) : std::nullopt};
    return slice.enforced() ? container_entry({.grants = slice.grants, .mode = slice.mode}, host)
                            : unsliced_container_entry(host);
  }

  // A claim is among the arrivals until it is among the prepared, so they are read in that order.
  void add_known_claims(std::vector<Claim>& claims) const {
    std::ranges::move(arrivals_.all(), std::back_inserter(claims));
    std::ranges::move(prepared_.all(), std::back_inserter(claims));
  }

  std::vector<GpuOffer> hear_from_agent() {
    const protocol::Configuration configuration = agent_.configuration(Deadline(kAgentTimeout));
    reporter_.attempt("claims that have gone", [&] { sweep(); });

    // Claims come and go during the call, and its answer may have the slice of any of them.
    std::vector<Claim> claims;
    add_known_claims(claims);
    const Status status = agent_.status();
    add_known_claims(claims);

    // Even in mid-change, which may be waiting for a release.
    release_strays(status, claims);
    keep_slices(status);
    gpu_devices_.look();
    gpu_devices_.provide(status.gpus);

    require_settled(configuration);
    std::vector<GpuOffer> offers = make_offers(config_of(configuration.settings), status, claims);
    reporter_.report("agent",
                     fmt::format("configuration {} is in force", configuration.fingerprint));
    for (GpuOffer& offer : offers) {
      if (offer.problem.empty()) offer.problem = gpu_devices_.problem_with(offer.gpu.uuid);
      reporter_.report(fmt::format("GPU {}", offer.gpu.index), offer.problem);
    }
    return offers;
  }

  void release_strays(const Status& status, const std::vector<Claim>& claims) {
    std::set<std::string> keys;
    for (const Claim& claim : claims) keys.insert(claim.key());
    for (const SliceStatus& slice : status.slices) {
      const std::string key = slice.lease.value_or("");
      if (!is_a_pods(slice) || slice.state == SliceState::kEnding || keys.contains(key)) continue;
      reporter_.attempt("releasing a slice", [&] { release_unless_in_use(agent_, key); });
    }
  }

  // A slice is lost when the agent's files are, and its containers need one to start again.
  void keep_slices(const Status& status) {
    for (const Claim& claim : prepared_.all()) {
      const auto has_its_key = [key = claim.key()](const auto& slice) {
        return slice.lease == key;
      };
      if (prepared_.has_entry(claim) && std::ranges::any_of(status.slices, has_its_key)) continue;
      reporter_.attempt(claim.id.describe(), [&] {
        prepared_.set_entry(claim, entry_for(slice_for(claim, std::nullopt)));
      });
    }
  }

  // kubelet unprepares every claim that it remembers, but not one whose Prepare outlasted its pod,
  // or any once its own state is lost.
  void sweep() {
    if (!next_sweep_.passed()) return;
    next_sweep_ = Deadline(kSweepInterval);
    for (const Claim& claim : prepared_.all()) {
      const std::optional<Slice> slice = agent_.lookup(claim.key());
      if (slice && is_mounted(slice->directory)) continue;
      const std::optional<std::string> json = api_.find_claim(claim.id);
      if (!json || !has_allocation_of(*json, claim)) unprepare(claim.id);
    }
  }

  const Node& node_;
  const Client agent_;
  const ApiServer api_;
  Arrivals arrivals_;
  PreparedClaims prepared_{node_};
  Publisher publisher_;

  // These belong to the thread that makes the rounds.
  Reporter reporter_;
  GpuDevices gpu_devices_{node_};
  Deadline next_sweep_{0ms};
  Endpoint endpoint_{node_, *this};  // last, so that calls end before the rest goes
};

}  // namespace

void run_driver(const Node& node, const Options& options) {
  const Fd termination = watch_for_termination();
  const Fd lock = take_node(node);
  Driver driver(node, options);
  make_rounds(termination, [&] { driver.round(); });
}

}  // namespace gpuslice::kubernetes::dra
