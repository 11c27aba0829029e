#include "kubernetes/plugin/catalogue.h"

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
                       .minor = gpu.minor,
                       .memory = gpu.memory_usable + gpu.memory_unmanaged,
                       .unmanaged = gpu.memory_unmanaged};
  if (gpu.mps) on_gpu.mps_pipe_directory = gpu.mps->pipe_directory;
  on_gpu.problem = why_withdrawn(gpu, mode);
  return on_gpu;
}

Delivery delivery_for(const KubernetesSettings& settings) {
  return {.in_variable = settings.list_in_variable,
          .as_mounts = settings.list_as_mounts,
          .by_index = settings.list_by_index,
          .as_cdi_devices = settings.list_as_cdi_devices,
          .as_cdi_annotations = settings.list_as_cdi_annotations,
          .annotation_prefix = settings.cdi_annotation_prefix,
          .device_root = settings.device_root,
          .mps_shm = settings.mount_mps_shm};
}

bool is_named(const GpuStatus& gpu, const std::string& name) {
  return std::ranges::count(names_of(gpu.uuid, gpu.index, parent_of(gpu)), name) != 0;
}

int replicas_on(const GpuStatus& gpu, const Sharing& sharing) {
  for (const auto& [name, replicas] : sharing.replicas_by_gpu) {
    if (is_named(gpu, name)) return replicas;
  }
  return sharing.replicas;
}

std::vector<std::string> unknown_gpus(const Config& config, const std::vector<GpuStatus>& gpus) {
  std::vector<std::string> unknown;
  const auto check = [&](const char* setting, const std::string& name) {
    if (std::ranges::any_of(gpus, [&](const auto& gpu) { return is_named(gpu, name); })) return;
    unknown.push_back(fmt::format("{}: {}", setting, name));
  };
  for (const std::string& name : config.kubernetes.by_memory) check("byMemory", name);
  for (const auto& [name, replicas] : config.sharing.replicas_by_gpu) check("devices", name);
  return unknown;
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

  int shared_ids = 0;
  for (const GpuStatus& gpu : gpus) {
    const bool in_gib = std::ranges::any_of(
        settings.by_memory, [&](const std::string& name) { return is_named(gpu, name); });
    Resource& resource = in_gib ? by_memory : shared;
    ResourceOnGpu& on_gpu = resource.gpus.emplace_back(part_on(gpu, resource.mode));
    on_gpu.units =
        in_gib ? static_cast<int>(on_gpu.memory / kGiB) : replicas_on(gpu, config.sharing);
    if (!in_gib) shared_ids += on_gpu.units;
  }
  if (shared_ids > kMostIds) {
    throw Error(Code::kInvalid,
                fmt::format("{} replicas on {} GPUs are more than kubelet can list", shared_ids,
                            shared.gpus.size()),
                fmt::format("configure at most {} in all", kMostIds));
  }

  Catalogue catalogue{.fingerprint = configuration.fingerprint,
                      .resources = {std::move(shared), std::move(by_memory)},
                      .delivery = delivery_for(settings),
                      .unknown_gpus = unknown_gpus(config, gpus)};
  std::erase_if(catalogue.resources,
                [](const Resource& resource) { return resource.gpus.empty(); });
  return catalogue;
}

std::string device_id(const Resource& resource, const GpuUuid& gpu, int number) {
  return resource.unit == Unit::kGpu ? gpu.text : fmt::format("{}::{}", gpu.text, number);
}

GpuUuid gpu_of(const std::string& id) { return {id.substr(0, id.find("::"))}; }

}  // namespace gpuslice::kubernetes
