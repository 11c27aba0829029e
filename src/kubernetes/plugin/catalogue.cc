#include "kubernetes/plugin/catalogue.h"

#include "base/text.h"

namespace gpuslice::kubernetes {
namespace {

constexpr const char* kMemoryResource = "gpuslice.io/memory-gib";
// kubelet takes a list of at most 4 MiB, which is about 60,000 IDs.
constexpr int kMostIds = 50'000;

class Reader {
 public:
  explicit Reader(const protocol::Configuration& configuration)
      : settings_(configuration.settings) {}

  const std::string& text(const std::string& key) const {
    const auto found = settings_.find(key);
    if (found == settings_.end()) {
      throw Error(Code::kInvalid, fmt::format("the agent has no setting {}", key),
                  "run the same release of gpusliced and gpuslice-kubernetes");
    }
    return found->second;
  }

  // For a single value too.
  bool lists(const std::string& key, const std::string& value) const {
    return std::ranges::count(split(text(key), ','), value) != 0;
  }
  bool is_on(const std::string& key) const { return text(key) == "true"; }

 private:
  const std::map<std::string, std::string>& settings_;
};

Unit shared_unit(const Reader& settings) {
  const std::string& method = settings.text("sharing.method");
  if (method == "none") return Unit::kGpu;
  if (method != "timeSlicing") return Unit::kReplica;
  return settings.is_on("gpuslice.kubernetes.capTimeSlices") ? Unit::kCappedTimeSlice
                                                             : Unit::kTimeSlice;
}

ResourceOnGpu part_on(const GpuStatus& gpu, Mode mode) {
  ResourceOnGpu on_gpu{.gpu = gpu.uuid,
                       .index = gpu.index,
                       .memory = gpu.memory_usable + gpu.memory_unmanaged,
                       .unmanaged = gpu.memory_unmanaged};
  if (gpu.mps) on_gpu.mps_pipe_directory = gpu.mps->pipe_directory;
  if (!gpu.healthy) {
    on_gpu.problem = gpu.problem.value_or("it is unhealthy");
  } else if (mode == Mode::kOverlap && (!gpu.mps || gpu.mps->state != "running")) {
    on_gpu.problem = "its MPS is not running";
  }
  return on_gpu;
}

}  // namespace

const ResourceOnGpu* Resource::find(const GpuUuid& gpu) const {
  const auto found = std::ranges::find(gpus, gpu, &ResourceOnGpu::gpu);
  return found != gpus.end() ? &*found : nullptr;
}

const Resource* Catalogue::find(const std::string& name) const {
  const auto found = std::ranges::find(resources, name, &Resource::name);
  return found != resources.end() ? &*found : nullptr;
}

void Catalogue::withdraw(const std::string& why) {
  for (Resource& resource : resources) {
    for (ResourceOnGpu& on_gpu : resource.gpus) on_gpu.problem = why;
  }
}

void require_settled(const protocol::Configuration& configuration) {
  if (!configuration.fingerprint.empty() && !configuration.changing) return;
  throw Error(Code::kUnavailable, fmt::format("the agent's configuration is not in force yet: {}",
                                              join(configuration.pending, "; ")));
}

bool has_mps_for_pods(const protocol::Configuration& configuration) {
  return Reader(configuration).is_on("gpuslice.mps.multiUser");
}

Catalogue make_catalogue(const protocol::Configuration& configuration,
                         const std::vector<GpuStatus>& gpus) {
  require_settled(configuration);
  const Reader settings(configuration);
  const Mode enforcing =
      settings.text("gpuslice.mode") == "isolated" ? Mode::kIsolated : Mode::kOverlap;
  const Unit unit = shared_unit(settings);
  Resource shared{settings.text("sharing.resource"), unit,
                  unit == Unit::kReplica ? enforcing : Mode::kIsolated,
                  settings.is_on("sharing.failRequestsGreaterThanOne"),
                  settings.text("flags.plugin.sharedDevicesAllocationPolicy") == "packed"};
  // Packing leaves the largest holes, which is all that lets a large request in.
  Resource by_memory{kMemoryResource, Unit::kGib, enforcing, false, true};
  const int replicas = parse_integer<int>(settings.text("sharing.replicas")).value_or(1);

  const std::string choice = "gpuslice.kubernetes.byMemory";
  std::vector<std::string> unknown = split(settings.text(choice), ',');
  for (const char* word : {"all", "none"}) std::erase(unknown, word);
  for (const GpuStatus& gpu : gpus) {
    const auto times_named =
        std::erase(unknown, gpu.uuid.text) + std::erase(unknown, std::to_string(gpu.index));
    const bool in_gib = times_named > 0 || settings.text(choice) == "all";
    Resource& resource = in_gib ? by_memory : shared;
    ResourceOnGpu& on_gpu = resource.gpus.emplace_back(part_on(gpu, resource.mode));
    on_gpu.units = in_gib ? static_cast<int>(on_gpu.memory / kGiB) : replicas;
  }
  if (std::ssize(shared.gpus) * replicas > kMostIds) {
    throw Error(Code::kInvalid,
                fmt::format("{} GPUs with {} replicas each are more than kubelet can list",
                            shared.gpus.size(), replicas),
                fmt::format("configure at most {} in all", kMostIds));
  }

  const std::string strategy = "flags.plugin.deviceListStrategy";
  Catalogue catalogue{
      configuration.fingerprint,
      {std::move(shared), std::move(by_memory)},
      {settings.lists(strategy, "envvar"), settings.lists(strategy, "volume-mounts"),
       settings.text("flags.plugin.deviceIDStrategy") == "index",
       settings.is_on("gpuslice.kubernetes.mountMpsShm")},
      std::move(unknown)};
  std::erase_if(catalogue.resources,
                [](const Resource& resource) { return resource.gpus.empty(); });
  return catalogue;
}

std::string device_id(const Resource& resource, const GpuUuid& gpu, int number) {
  return resource.unit == Unit::kGpu ? gpu.text : fmt::format("{}::{}", gpu.text, number);
}

GpuUuid gpu_of(const std::string& id) { return {id.substr(0, id.find("::"))}; }

}  // namespace gpuslice::kubernetes
