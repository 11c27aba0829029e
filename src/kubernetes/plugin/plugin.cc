// A container's lease is taken just before it starts, and not when it is admitted. The scheduler
// counts IDs and knows nothing of their sizes, so after a change of configuration it can place a
// pod in the instant that a smaller one leaves. A refusal at admission would fail that pod for
// good; at its start, it only has to wait.
#include "kubernetes/plugin/plugin.h"

#include <mutex>

#include "base/files.h"
#include "base/log.h"
#include "client/client.h"
#include "kubernetes/plugin/registry.h"

namespace gpuslice::kubernetes {
namespace {

constexpr Milliseconds kRoundInterval = 500ms;
constexpr Milliseconds kAgentTimeout = 5s;
// Enough for a departed pod's slice to be freed. Longer waits are left to kubelet's retries.
constexpr Milliseconds kRoomTimeout = 5s;
constexpr Milliseconds kLockTimeout = 2s;

// An init container is known only by the IDs that it hands on to a later container of its pod.
void name_after_holder(Request& request, const DeviceIds& device_ids, const Holders& holders) {
  request.name = "init-container";
  for (const auto& [held, holder] : holders) {
    if (!held.overlaps(device_ids)) continue;
    request.labels = {{"namespace", holder.pod_namespace}, {"pod", holder.pod}};
    request.name = holder.pod_namespace + "/" + holder.pod;
    if (held != device_ids) continue;
    request.labels["container"] = holder.container;
    request.name += "/" + holder.container;
    break;
  }
  request.name.resize(std::min(request.name.size(), kMaxNameLength));
}

class Plugin final : public Allocator {
 public:
  explicit Plugin(const Node& node)
      : node_(node), agent_(node.state, StartAgent::kNever), registry_(node.bookings()) {}

  void round() {
    attempt("pod resources", [&] { review_bookings(); });
    const std::vector<SliceStatus> slices = hear_from_agent();
    const auto is_ours = [](const SliceStatus& slice) {
      return slice.lease.value_or("").starts_with(Registry::kKeyPrefix);
    };
    std::vector<SliceStatus> others;
    std::ranges::remove_copy_if(slices, std::back_inserter(others), is_ours);
    advertise(locked([&] { return take_inventory(catalogue_, registry_.held(), others); }));

    for (const SliceStatus& slice : slices) {
      if (!is_ours(slice) || slice.state == SliceState::kEnding) continue;
      const std::string key = slice.lease.value_or("");
      if (locked([&] { return registry_.has_lease(key); })) continue;
      attempt("releasing a slice", [&] { release_unless_in_use(key); });
    }
  }

  Ids prefer(const DeviceIds& available, const Ids& required, int size) override {
    const std::lock_guard lock(mutex_);
    const Resource* resource = catalogue_.find(available.resource);
    return kubernetes::prefer(resource != nullptr ? *resource : Resource{}, available.ids, required,
                              size);
  }

  Entry allocate(const DeviceIds& device_ids) override {
    const std::lock_guard lock(mutex_);
    Booking booking = book(device_ids);
    Entry entry = entry_for(node_, catalogue_, booking, registry_.link(device_ids));
    registry_.add(std::move(booking));
    return entry;
  }

  void prepare(const DeviceIds& device_ids) override {
    std::optional<Request> request = locked([&] {
      if (!registry_.contains(device_ids)) book_late(device_ids);
      return registry_.begin_start(device_ids);
    });
    if (!request) return;  // A restart, which needs no agent.
    const Holders holders = list_holders(node_);
    locked([&] { require_one_resource(device_ids, holders); });
    name_after_holder(*request, device_ids, holders);
    const Slice slice = acquire(*request);
    locked([&] { registry_.finish_start(device_ids, slice, holders.contains(device_ids)); });
    log("{}: has {}", slice.name, describe(request->demand));
  }

 private:
  template <typename Work>
  std::invoke_result_t<Work> locked(Work work) {
    const std::lock_guard lock(mutex_);
    return work();
  }

  // Logs what has become of `subject`, unless that is what was last logged.
  void report(const std::string& subject, const std::string& state) {
    if (std::exchange(reported_[subject], state) != state) {
      log("{}: {}", subject, state.empty() ? "working again" : state);
    }
  }

  template <typename Work>
  void attempt(const std::string& subject, Work work) {
    try {
      work();
      report(subject, "");
    } catch (const Error& error) {
      report(subject, error.what());
    }
  }

  void review_bookings() {
    if (locked([&] { return registry_.empty(); })) return;
    const Clock::time_point asked_at = Clock::now();
    const Holders holders = list_holders(node_);
    locked([&] { registry_.review(holders, asked_at); });
  }

  // A container can outlive its booking: if its pod was deleted by force, or --directory changed.
  void release_unless_in_use(const std::string& key) const {
    const std::optional<Slice> slice = agent_.lookup(key);
    if (!slice || is_mounted(slice->directory)) return;
    log("{}: its container has gone", slice->name);
    agent_.release(key);
  }

  // Brings the catalogue up to date. Returns the agent's slices, or none if it does not answer.
  std::vector<SliceStatus> hear_from_agent() {
    Status status;
    try {
      const protocol::Configuration configuration = agent_.configuration(Deadline(kAgentTimeout));
      status = agent_.status();  // Even in mid-change, which may be waiting for a release.
      Catalogue catalogue = make_catalogue(configuration, status.gpus);
      report("agent", fmt::format("configuration {} is in force", catalogue.fingerprint));
      for (const std::string& name : catalogue.unknown_gpus) {
        report("byMemory: " + name, "this node has no such GPU");
      }
      for (const Resource& resource : catalogue.resources) {
        for (const ResourceOnGpu& on_gpu : resource.gpus) {
          report(fmt::format("GPU {}", on_gpu.index), on_gpu.problem);
        }
      }
      locked([&] { catalogue_ = std::move(catalogue); });
    } catch (const Error& error) {
      report("agent", fmt::format("nothing is on offer, because {}", error.what()));
      locked([&] { catalogue_.withdraw(error.cause()); });
    }
    return std::move(status.slices);
  }

  void advertise(const Inventory& inventory) {
    std::erase_if(endpoints_, [&](const auto& entry) { return !inventory.contains(entry.first); });
    for (const auto& entry : inventory) {
      const std::string& resource = entry.first;
      const Devices& devices = entry.second;
      const auto healthy = std::ranges::count(devices, true, &Devices::value_type::second);
      report(resource, fmt::format("{} of {} are healthy", healthy, devices.size()));
      Endpoint& endpoint = endpoints_.try_emplace(resource, node_, resource, *this).first->second;
      attempt("registering " + resource, [&] { endpoint.advertise(devices); });
    }
  }

  Booking book(const DeviceIds& device_ids) const {
    const Resource* resource = catalogue_.find(device_ids.resource);
    if (resource == nullptr) {
      throw Error(Code::kNotFound,
                  fmt::format("this node no longer offers {}", device_ids.resource),
                  "create the pod again");
    }
    return make_booking(*resource, device_ids.ids);
  }

  // Another plugin may have admitted it, and mounts cannot be added now.
  void book_late(const DeviceIds& device_ids) {
    Booking booking = book(device_ids);
    if (booking.is_enforced()) {
      throw Error(Code::kNotFound,
                  "there is no record of this container's admission, so it would have no limits",
                  "create the pod again");
    }
    registry_.add(std::move(booking));
  }

  // kubelet would give the container some of the mounts and variables of each.
  void require_one_resource(const DeviceIds& device_ids, const Holders& holders) const {
    const auto own = holders.find(device_ids);
    if (own == holders.end()) return;
    for (const auto& [other, holder] : holders) {
      if (other == device_ids || holder != own->second || !registry_.contains(other)) continue;
      throw Error(Code::kInvalid,
                  fmt::format("the container asks for both {} and {}, which are on different GPUs",
                              device_ids.resource, other.resource),
                  "ask for one of them");
    }
  }

  Slice acquire(Request request) const {
    const protocol::Configuration configuration = agent_.configuration(Deadline(kAgentTimeout));
    require_settled(configuration);
    require_mode_for_pods(request.demand, configuration);
    request.fingerprint = configuration.fingerprint;
    request.wait = kRoomTimeout;
    try {
      return agent_.acquire(request);
    } catch (const Error& error) {  // The agent's advice is for the command line.
      throw Error(error.code(), error.cause(),
                  error.code() == Code::kInvalid ? "create the pod again"
                                                 : "the container will start when that has passed");
    }
  }

  const Node& node_;
  const Client agent_;

  std::mutex mutex_;  // never held while waiting for the agent or kubelet
  Catalogue catalogue_;
  Registry registry_;

  // These belong to the thread that makes the rounds.
  std::map<std::string, std::string> reported_;
  std::map<std::string, Endpoint> endpoints_;  // last, so that calls end before the rest goes
};

}  // namespace

void run_plugin(const Node& node) {
  const Fd termination = watch_for_termination();
  make_directory(node.directory, 0755);
  // kubelet would take a second plugin's registration, and never tell the first.
  const Fd lock = lock_directory(node.directory, Deadline(kLockTimeout));
  if (!lock) {
    throw Error(Code::kExists, fmt::format("another plugin is using {}", node.directory),
                "run only one on a node");
  }
  node.files().install();
  Plugin plugin(node);
  do {
    plugin.round();
  } while (!Deadline(kRoundInterval).wait_for(termination.get(), POLLIN));
}

}  // namespace gpuslice::kubernetes
