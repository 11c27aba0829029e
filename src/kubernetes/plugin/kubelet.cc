#include "kubernetes/plugin/kubelet.h"

#include <grpcpp/grpcpp.h>
#include <sys/stat.h>

#include <condition_variable>
#include <mutex>

#include "base/files.h"
#include "base/log.h"
#include "device_plugin.grpc.pb.h"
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
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kCallTimeout);
  Answer answer;
  if (const grpc::Status status = (stub.*method)(&context, question, &answer); !status.ok()) {
    throw Error(Code::kUnavailable,
                fmt::format("a call to kubelet at {} failed: {}", socket, status.error_message()));
  }
  return answer;
}

// A new file may get the number of one that was just removed, but not its time as well.
std::optional<std::tuple<ino_t, time_t, long>> identify(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return std::tuple(status.st_ino, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

}  // namespace

class Endpoint::Service final : public v1beta1::DevicePlugin::Service {
 public:
  Service(const Node& node, const std::string& resource, Allocator& allocator)
      : resource_(resource),
        socket_(
            fmt::format("{}/device-plugins/gpuslice-{}.sock", node.kubelet, base_name(resource))),
        allocator_(allocator) {}
  ~Service() override { stop_listening(); }

  void advertise(const Devices& devices) {
    std::unique_lock lock(mutex_);
    if (devices != devices_) {
      devices_ = devices;
      changed_.notify_all();
    }
    const bool is_watched = watchers_ > 0;
    lock.unlock();

    // kubelet removes every socket as it starts, and never calls back once a stream has ended.
    if (!server_ || identify(socket_) != identity_) {
      listen();
    } else if (is_watched || !watch_expected_.passed()) {
      return;
    }
    v1beta1::RegisterRequest request;
    request.set_version("v1beta1");
    request.set_endpoint(base_name(socket_));
    request.set_resource_name(resource_);
    call<v1beta1::Registration>(parent_path(socket_) + "/kubelet.sock",
                                &v1beta1::Registration::Stub::Register, request);
    watch_expected_ = Deadline(kCallTimeout);
    log("{}: registered with kubelet", resource_);
  }

 private:
  using Context = grpc::ServerContext;

  void listen() {
    stop_listening();
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("unix:" + socket_, grpc::InsecureServerCredentials())
                  .RegisterService(this)
                  .BuildAndStart();
    if (!server_) {
      throw Error(Code::kSystem, fmt::format("cannot listen at {}", socket_),
                  "check --kubelet-directory");
    }
    identity_ = identify(socket_);
    watch_expected_ = Deadline(0ms);
  }

  void stop_listening() {
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + 100ms);
    server_.reset();
  }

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
        const Entry entry = allocator_.allocate(device_ids(container.ids()));
        auto& answer = *response->add_containers();
        for (const auto& [name, value] : entry.variables) {
          if (value) (*answer.mutable_envs())[name] = *value;
        }
        for (const Mount& mount : entry.mounts) {
          auto& rendered = *answer.add_mounts();
          rendered.set_container_path(mount.container_path);
          rendered.set_host_path(mount.host_path);
          rendered.set_read_only(mount.read_only);
        }
      }
    });
  }

  grpc::Status PreStartContainer(Context*, const v1beta1::Ids* request, v1beta1::Empty*) override {
    return guarded([&] { allocator_.prepare(device_ids(request->ids())); });
  }

  const std::string resource_;
  const std::string socket_;
  Allocator& allocator_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Devices devices_;
  int watchers_ = 0;

  // These belong to the thread that advertises.
  std::unique_ptr<grpc::Server> server_;
  decltype(identify({})) identity_;
  Deadline watch_expected_{0ms};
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

}  // namespace gpuslice::kubernetes
