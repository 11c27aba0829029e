#include "kubernetes/plugin/catalogue.h"

#include "config/config.h"

namespace gpuslice::kubernetes {
namespace {

constexpr const char* kMemoryResource = "gpuslice.io/memory-gib";
// kubelet takes a list of at most 4 MiB, which is about 60,000 IDs.
constexpr int kMostIds = 50'000;

using MigStrategy = KubernetesSettings::MigStrategy;

Unit shared_unit(const Config& config) {
  if (config.sharing.method == Sharing::Method::kNone) return Unit::kGpu;
  if (config.sharing.method == Sharing::Method::kMps) return Unit::kReplica;
  return config.kubernetes.cap_time_slices ? Unit::kCappedTimeSlice : Unit::kTimeSlice;
}

ResourceOnGpu part_on(const GpuStatus& gpu, Mode mode) {
  ResourceOnGpu on_gpu{.gpu = gpu.uuid,
                       .index = gpu.index,
                       .device_nodes = device_nodes_of(gpu),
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

// The resource that a device is offered as, unless that is by the GiB, and in how many units.
std::pair<Resource, int> resource_for(const GpuStatus& gpu, const Config& config) {
  const Sharing& sharing = config.sharing;
  std::string name = "nvidia.com/gpu";
  int replicas = replicas_on(gpu, sharing);
  bool is_shared = sharing.replicas > 1 || !sharing.replicas_by_gpu.empty();
  if (gpu.mig && config.kubernetes.mig_strategy == MigStrategy::kMixed) {
    name = "nvidia.com/mig-" + gpu.mig->profile;
    std::ranges::replace(name, '+', '.');  // as in 1g.10gb+me
    const auto found = sharing.replicas_by_mig_resource.find(name);
    is_shared = found != sharing.replicas_by_mig_resource.end();
    replicas = is_shared ? found->second : 1;
  }
  const Unit unit = is_shared ? shared_unit(config) : Unit::kGpu;
  return {{.name = is_shared && sharing.resource.ends_with(".shared") ? name + ".shared" : name,
           .unit = unit,
           .mode = unit == Unit::kReplica ? config.mode_of_capped_pods() : Mode::kIsolated,
           .one_each = is_shared && sharing.fail_requests_greater_than_one,
           .packed = config.kubernetes.packed},
          replicas};
}

bool is_by_memory(const GpuStatus& gpu, const KubernetesSettings& settings) {
  return std::ranges::any_of(settings.by_memory,
                             [&](const std::string& name) { return is_named(gpu, name); });
}

// Why MIG keeps a device from being offered as that resource; empty if it does not.
std::string mig_problem(const GpuStatus& gpu, const Resource& resource, int units,
                        const std::vector<GpuStatus>& all, const KubernetesSettings& settings) {
  const MigStrategy strategy = settings.mig_strategy;
  if (resource.unit == Unit::kGib) return {};
  if (gpu.mig && strategy == MigStrategy::kNone)
    return "it is a MIG instance, and migStrategy is none";
  const auto profile_of = [](const GpuStatus& one) { return one.mig ? one.mig->profile : ""; };
  const auto differs = [&](const GpuStatus& other) {
    return profile_of(other) != profile_of(gpu) && !other.drained && !is_by_memory(other, settings);
  };
  if (strategy == MigStrategy::kSingle && std::ranges::any_of(all, differs)) {
    return "migStrategy single needs every GPU to have instances of one profile, or none to have "
           "any";
  }
  if (gpu.mig && resource.mode == Mode::kOverlap && units > gpu.mig->mps_clients) {
    return fmt::format("its MPS server takes {} clients, which is fewer than its replicas",
                       gpu.mig->mps_clients);
  }
  return {};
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
  // Packing leaves the largest holes, which is all that lets a large request in.
  const Resource by_memory{.name = kMemoryResource,
                           .unit = Unit::kGib,
                           .mode = config.mode_of_capped_pods(),
                           .packed = true};

  Catalogue catalogue{.fingerprint = configuration.fingerprint,
                      .delivery = delivery_for(settings),
                      .unknown_gpus = unknown_gpus(config, gpus)};
  std::vector<Resource>& resources = catalogue.resources;
  for (const GpuStatus& gpu : gpus) {
    const bool in_gib = is_by_memory(gpu, settings);
    const auto [kind, replicas] = in_gib ? std::pair(by_memory, 0) : resource_for(gpu, config);
    auto resource = std::ranges::find(resources, kind.name, &Resource::name);
    if (resource == resources.end()) resource = resources.insert(resource, kind);
    ResourceOnGpu& on_gpu = resource->gpus.emplace_back(part_on(gpu, kind.mode));
    on_gpu.units = in_gib ? static_cast<int>(on_gpu.memory / kGiB) : replicas;
    const bool is_capped = kind.unit != Unit::kGpu && kind.unit != Unit::kTimeSlice;
    if (on_gpu.problem.empty() && is_capped) on_gpu.problem = why_no_capped_slices(gpu, config);
    if (on_gpu.problem.empty())
      on_gpu.problem = mig_problem(gpu, kind, on_gpu.units, gpus, settings);
  }
  for (const Resource& resource : resources) {
    int ids = 0;
    for (const ResourceOnGpu& on_gpu : resource.gpus) ids += on_gpu.units;
    if (ids <= kMostIds) continue;
    throw Error(Code::kInvalid,
                fmt::format("{} replicas on {} GPUs are more than kubelet can list", ids,
                            resource.gpus.size()),
                fmt::format("configure at most {} in all", kMostIds));
  }
  return catalogue;
}

std::string device_id(const Resource& resource, const GpuUuid& gpu, int number) {
  return resource.unit == Unit::kGpu ? gpu.text : fmt::format("{}::{}", gpu.text, number);
}

GpuUuid gpu_of(const std::string& id) { return {id.substr(0, id.find("::"))}; }

}  // namespace gpuslice::kubernetes
