#include "kubernetes/plugin/kubelet.h"

#include <condition_variable>
#include <mutex>

#include <nlohmann/json.hpp>
#include "base/files.h"

#include "base/files.h"
#include "base/log.h"
#include "device_plugin.grpc.pb.h"
#include "kubernetes/common/grpc_socket.h"
#include "pod_resources.grpc.pb.h"

namespace gpuslice::kubernetes {
namespace {

constexpr Milliseconds kCallTimeout = 3s;

// Each call has a channel of its own, since one that has failed waits before it connects again.
template <typename Api, typename Question, typename Answer>
Answer call(const std::string& socket,
            grpc::Status (Api::Stub::*method)(grpc::ClientContext*, const Question&, Answer*),
            const Question& question) {
  grpc::ChannelArguments arguments;
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(64 << 20);
  typename Api::Stub stub(
      grpc::CreateCustomChannel("unix:" + socket, grpc::InsecureChannelCredentials(), arguments));
  Answer answer;
  grpc::Status status;
  // kubelet limits the rate of calls for pod resources, over all of that API's clients.
  const auto is_answered = [&] {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + kCallTimeout);
    status = (stub.*method)(&context, question, &answer);
    return status.error_code() != grpc::StatusCode::RESOURCE_EXHAUSTED;
  };
  Deadline(kCallTimeout).ask_until(is_answered, 200ms);
  if (!status.ok()) {
    throw Error(Code::kUnavailable,
                fmt::format("a call to kubelet at {} failed: {}", socket, status.error_message()));
  }
  return answer;
}

void render(const Allocation& allocation, v1beta1::AllocateResponse::Container& answer) {
  for (const auto& [name, value] : allocation.entry.variables) {
    if (value) (*answer.mutable_envs())[name] = *value;
  }
  for (const Mount& mount : allocation.entry.mounts) {
    auto& rendered = *answer.add_mounts();
    rendered.set_container_path(mount.container_path);
    rendered.set_host_path(mount.host_path);
    rendered.set_read_only(mount.read_only);
  }
  for (const auto& [container_path, host_path] : allocation.device_nodes) {
    auto& rendered = *answer.add_devices();
    rendered.set_container_path(container_path);
    rendered.set_host_path(host_path);
    rendered.set_permissions("rw");
  }
  for (const auto& [key, value] : allocation.annotations)
    (*answer.mutable_annotations())[key] = value;
  for (const std::string& name : allocation.cdi_devices) answer.add_cdi_devices()->set_name(name);
}

}  // namespace

class Endpoint::Service final : public v1beta1::DevicePlugin::Service {
 public:
  Service(const Node& node, const std::string& resource, Allocator& allocator)
      : resource_(resource),
        allocator_(allocator),
        socket_(
            fmt::format("{}/device-plugins/gpuslice-{}.sock", node.kubelet, base_name(resource))) {}

  void advertise(const Devices& devices) {
    std::unique_lock lock(mutex_);
    if (devices != devices_) {
      devices_ = devices;
      changed_.notify_all();
    }
    const bool is_watched = watchers_ > 0;
    lock.unlock();

    // kubelet removes every socket as it starts, and never calls back once a stream has ended.
    if (!socket_.is_listening()) {
      socket_.listen({this});
      watch_expected_ = Deadline(0ms);
    } else if (is_watched || !watch_expected_.passed()) {
      return;
    }
    v1beta1::RegisterRequest request;
    request.set_version("v1beta1");
    request.set_endpoint(base_name(socket_.path()));
    request.set_resource_name(resource_);
    call<v1beta1::Registration>(parent_path(socket_.path()) + "/kubelet.sock",
                                &v1beta1::Registration::Stub::Register, request);
    watch_expected_ = Deadline(kCallTimeout);
    log("{}: registered with kubelet", resource_);
  }

 private:
  using Context = grpc::ServerContext;

  template <typename Work>
  grpc::Status guarded(Work work) const {
    try {
      work();
      return grpc::Status::OK;
    } catch (const std::exception& error) {
      log("{}: refused a container: {}", resource_, error.what());
      return {grpc::StatusCode::FAILED_PRECONDITION, fmt::format("gpuslice: {}", error.what())};
    }
  }

  template <typename Strings>
  DeviceIds device_ids(const Strings& ids) const {
    return {resource_, {ids.begin(), ids.end()}};
  }

  grpc::Status GetDevicePluginOptions(Context*, const v1beta1::Empty*,
                                      v1beta1::Options* options) override {
    options->set_pre_start_required(true);
    options->set_get_preferred_allocation_available(true);
    return grpc::Status::OK;
  }

  grpc::Status ListAndWatch(Context* context, const v1beta1::Empty*,
                            grpc::ServerWriter<v1beta1::DeviceList>* stream) override {
    std::unique_lock lock(mutex_);
    ++watchers_;
    std::optional<Devices> sent;
    // Cancellation gives no event.
    for (bool open = true; open && !context->IsCancelled();) {
      if (!changed_.wait_for(lock, 200ms, [&] { return sent != devices_; })) continue;
      v1beta1::DeviceList list;
      for (const auto& [id, healthy] : sent.emplace(devices_)) {
        auto& device = *list.add_devices();
        device.set_id(id);
        device.set_health(healthy ? "Healthy" : "Unhealthy");
      }
      lock.unlock();
      open = stream->Write(list);
      lock.lock();
    }
    --watchers_;
    return grpc::Status::OK;
  }

  grpc::Status GetPreferredAllocation(Context*, const v1beta1::PreferenceRequest* request,
                                      v1beta1::ContainerList* response) override {
    return guarded([&] {
      for (const auto& container : request->containers()) {
        const Ids ids =
            allocator_.prefer(device_ids(container.available()),
                              device_ids(container.must_include()).ids, container.size());
        response->add_containers()->mutable_ids()->Add(ids.begin(), ids.end());
      }
    });
  }

  grpc::Status Allocate(Context*, const v1beta1::ContainerList* request,
                        v1beta1::AllocateResponse* response) override {
    return guarded([&] {
      for (const v1beta1::Ids& container : request->containers()) {
        render(allocator_.allocate(device_ids(container.ids())), *response->add_containers());
      }
    });
  }

  grpc::Status PreStartContainer(Context*, const v1beta1::Ids* request, v1beta1::Empty*) override {
    return guarded([&] { allocator_.prepare(device_ids(request->ids())); });
  }

  const std::string resource_;
  Allocator& allocator_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Devices devices_;
  int watchers_ = 0;

  // These belong to the thread that advertises.
  Deadline watch_expected_{0ms};
  GrpcSocket socket_;  // last, so that calls end before the rest goes
};

Endpoint::Endpoint(const Node& node, const std::string& resource, Allocator& allocator)
    : service_(std::make_unique<Service>(node, resource, allocator)) {}

Endpoint::~Endpoint() = default;

void Endpoint::advertise(const Devices& devices) { service_->advertise(devices); }

Holders list_holders(const Node& node) {
  const auto listing =
      call<v1::PodResourcesLister>(node.kubelet + "/pod-resources/kubelet.sock",
                                   &v1::PodResourcesLister::Stub::List, v1::ListRequest());
  Holders holders;
  for (const auto& pod : listing.pods()) {
    for (const auto& container : pod.containers()) {
      std::map<std::string, Ids> held;  // One resource may come in several entries.
      for (const auto& devices : container.devices()) {
        held[devices.resource_name()].insert(devices.ids().begin(), devices.ids().end());
      }
      for (const auto& [resource, ids] : held) {
        holders[{resource, ids}] = {pod.namespace_(), pod.name(), container.name()};
      }
    }
  }
  return holders;
}

std::string pod_with(const DeviceIds& device_ids, const Node& node) {
  const auto text =
      read_file(node.kubelet + "/device-plugins/kubelet_internal_checkpoint", SIZE_MAX);
  std::set<std::string> pods;
  try {
    const nlohmann::json checkpoint = nlohmann::json::parse(text.value_or(""));
    for (const auto& entry : checkpoint.at("Data").at("PodDeviceEntries")) {
      Ids ids;
      for (const auto& on_numa_node : entry.at("DeviceIDs")) ids.merge(on_numa_node.get<Ids>());
      if (DeviceIds{entry.at("ResourceName"), ids} == device_ids) pods.insert(entry.at("PodUID"));
    }
  } catch (const nlohmann::json::exception&) {
    return {};
  }
  return pods.size() == 1 ? *pods.begin() : "";
}

}  // namespace gpuslice::kubernetes
