// A container's lease is taken just before it starts, and not when it is admitted. The scheduler
// counts IDs and knows nothing of their sizes, so after a change of configuration it can place a
// pod in the instant that a smaller one leaves. A refusal at admission would fail that pod for
// good; at its start, it only has to wait.
#include "kubernetes/plugin/plugin.h"

#include <mutex>

#include "base/log.h"
#include "kubernetes/common/gpu_devices.h"
#include "kubernetes/common/leases.h"
#include "kubernetes/common/reporter.h"
#include "kubernetes/plugin/registry.h"

namespace gpuslice::kubernetes {
namespace {

// Enough for a departed pod's slice to be freed. Longer waits are left to kubelet's retries.
constexpr Milliseconds kRoomTimeout = 5s;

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
    reporter_.attempt("pod resources", [&] { review_bookings(); });
    const std::vector<SliceStatus> slices = hear_from_agent();
    std::vector<SliceStatus> others;
    std::ranges::remove_copy_if(slices, std::back_inserter(others), is_a_pods);
    advertise(locked([&] { return take_inventory(catalogue_, registry_.held(), others); }));

    for (const SliceStatus& slice : slices) {
      if (!is_a_pods(slice) || slice.state == SliceState::kEnding) continue;
      const std::string key = slice.lease.value_or("");
      if (locked([&] { return registry_.has_lease(key); })) continue;
      reporter_.attempt("releasing a slice", [&] { release_unless_in_use(agent_, key); });
    }
  }

  Ids prefer(const DeviceIds& available, const Ids& required, int size) override {
    const std::lock_guard lock(mutex_);
    const Resource* resource = catalogue_.find(available.resource);
    return kubernetes::prefer(resource != nullptr ? *resource : Resource{}, available.ids, required,
                              size);
  }

  Allocation allocate(const DeviceIds& device_ids) override {
    const std::lock_guard lock(mutex_);
    Booking booking = book(device_ids);
    Allocation allocation = allocation_for(node_, catalogue_, booking, registry_.link(device_ids));
    registry_.add(std::move(booking));
    return allocation;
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
    if (request->lease) request->lease->pod = pod_with(device_ids, node_);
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

  void review_bookings() {
    if (locked([&] { return registry_.empty(); })) return;
    const Clock::time_point asked_at = Clock::now();
    const Holders holders = list_holders(node_);
    locked([&] { registry_.review(holders, asked_at); });
  }

  // Brings the catalogue up to date. Returns the agent's slices, or none if it does not answer.
  std::vector<SliceStatus> hear_from_agent() {
    Status status;
    try {
      const protocol::Configuration configuration = agent_.configuration(Deadline(kAgentTimeout));
      status = agent_.status();  // Even in mid-change, which may be waiting for a release.
      Catalogue catalogue = make_catalogue(configuration, status.gpus);
      arrange_delivery(catalogue, status.gpus);
      reporter_.report("agent", fmt::format("configuration {} is in force", catalogue.fingerprint));
      for (const std::string& name : catalogue.unknown_gpus) {
        reporter_.report(name, "this node has no such GPU");
      }
      for (const Resource& resource : catalogue.resources) {
        for (const ResourceOnGpu& on_gpu : resource.gpus) {
          reporter_.report(fmt::format("GPU {}", on_gpu.index), on_gpu.problem);
        }
      }
      locked([&] { catalogue_ = std::move(catalogue); });
    } catch (const Error& error) {
      reporter_.report("agent", fmt::format("nothing is on offer, because {}", error.what()));
      locked([&] { catalogue_.withdraw(error.cause()); });
      reporter_.attempt("CDI", [&] { gpu_devices_.restore(); });
    }
    return std::move(status.slices);
  }

  // The GPU Operator has NVIDIA's plugin use CDI whatever its file says, since nothing else gives a
  // pod the driver there. The variable stays for a runtime that ignores CDI: the spec voids it.
  void arrange_delivery(Catalogue& catalogue, const std::vector<GpuStatus>& gpus) {
    Delivery& delivery = catalogue.delivery;
    gpu_devices_.look();
    if (gpu_devices_.is_under_operator()) {
      delivery.as_cdi_devices = delivery.as_cdi_annotations = true;
      delivery.in_variable = delivery.in_variable || delivery.as_mounts;
      delivery.as_mounts = false;
    }
    if (!delivery.uses_cdi()) return;
    gpu_devices_.provide(gpus);
    for (Resource& resource : catalogue.resources) {
      for (ResourceOnGpu& on_gpu : resource.gpus) {
        if (on_gpu.problem.empty()) on_gpu.problem = gpu_devices_.problem_with(on_gpu.gpu);
      }
    }
  }

  void advertise(const Inventory& inventory) {
    std::erase_if(endpoints_, [&](const auto& entry) { return !inventory.contains(entry.first); });
    for (const auto& entry : inventory) {
      const std::string& resource = entry.first;
      const Devices& devices = entry.second;
      const auto healthy = std::ranges::count(devices, true, &Devices::value_type::second);
      reporter_.report(resource, fmt::format("{} of {} are healthy", healthy, devices.size()));
      Endpoint& endpoint = endpoints_.try_emplace(resource, node_, resource, *this).first->second;
      reporter_.attempt("registering " + resource, [&] { endpoint.advertise(devices); });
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
    const protocol::Configuration configuration = configuration_in_force(agent_);
    require_mode_for_pods(request.demand, configuration);
    request.fingerprint = configuration.fingerprint;
    request.wait = kRoomTimeout;
    return acquire_for_pod(agent_, request);
  }

  const Node& node_;
  const Client agent_;

  std::mutex mutex_;  // never held while waiting for the agent or kubelet
  Catalogue catalogue_;
  Registry registry_;

  // These belong to the thread that makes the rounds.
  Reporter reporter_;
  GpuDevices gpu_devices_{node_};
  std::map<std::string, Endpoint> endpoints_;  // last, so that calls end before the rest goes
};

}  // namespace

void run_plugin(const Node& node) {
  const Fd termination = watch_for_termination();
  const Fd lock = take_node(node);
  Plugin plugin(node);
  make_rounds(termination, [&] { plugin.round(); });
}

}  // namespace gpuslice::kubernetes
