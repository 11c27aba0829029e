#include "kubernetes/plugin/catalogue.h"

#include "base/text.h"
#include "config/config.h"

namespace gpuslice::kubernetes {
namespace {

constexpr const char* kMemoryResource = "gpuslice.io/memory-gib";
// kubelet takes a list of at most 4 MiB, which is about 60,000 IDs.
constexpr int kMostIds = 50'000;

Unit shared_unit(const Config& config) {
  if (config.sharing.method == Sharing::Method::kNone) return Unit::kGpu;
  if (config.sharing.method == Sharing::Method::kMps) return Unit::kReplica;
  return config.kubernetes.cap_time_slices ? Unit::kCappedTimeSlice : Unit::kTimeSlice;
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

void require_mode_for_pods(const Demand& demand, const protocol::Configuration& configuration) {
  if (demand.mode != Mode::kOverlap || config_of(configuration.settings).mps.multi_user) return;
  throw Error(Code::kMps, "the pod was admitted under MPS, which is no longer configured",
              "create the pod again");
}

Catalogue make_catalogue(const protocol::Configuration& configuration,
                         const std::vector<GpuStatus>& gpus) {
  require_settled(configuration);
  const Config config = config_of(configuration.settings);
  const KubernetesSettings& settings = config.kubernetes;
  const Unit unit = shared_unit(config);
  Resource shared{.name = config.sharing.resource,
                  .unit = unit,
                  .mode = unit == Unit::kReplica ? config.mode_of_capped_pods() : Mode::kIsolated,
                  .one_each = config.sharing.fail_requests_greater_than_one,
                  .packed = settings.packed};
  // Packing leaves the largest holes, which is all that lets a large request in.
  Resource by_memory{.name = kMemoryResource,
                     .unit = Unit::kGib,
                     .mode = config.mode_of_capped_pods(),
                     .packed = true};
  const int replicas = config.sharing.replicas;

  std::set<std::string> unknown = settings.by_memory;
  const bool all_in_gib = unknown.erase("all") != 0;
  for (const GpuStatus& gpu : gpus) {
    const auto times_named = unknown.erase(gpu.uuid.text) + unknown.erase(gpu.index.text());
    const bool in_gib = all_in_gib || times_named > 0;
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

  Catalogue catalogue{.fingerprint = configuration.fingerprint,
                      .resources = {std::move(shared), std::move(by_memory)},
                      .delivery = {.in_variable = settings.list_in_variable,
                                   .as_mounts = settings.list_as_mounts,
                                   .by_index = settings.list_by_index,
                                   .mps_shm = settings.mount_mps_shm},
                      .unknown_gpus = {unknown.begin(), unknown.end()}};
  std::erase_if(catalogue.resources,
                [](const Resource& resource) { return resource.gpus.empty(); });
  return catalogue;
}

std::string device_id(const Resource& resource, const GpuUuid& gpu, int number) {
  return resource.unit == Unit::kGpu ? gpu.text : fmt::format("{}::{}", gpu.text, number);
}

GpuUuid gpu_of(const std::string& id) { return {id.substr(0, id.find("::"))}; }

}  // namespace gpuslice::kubernetes
