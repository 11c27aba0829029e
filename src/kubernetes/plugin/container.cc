#include "kubernetes/plugin/container.h"

#include "base/files.h"
#include "base/text.h"
#include "kubernetes/common/gpu_devices.h"

namespace gpuslice::kubernetes {
namespace {

constexpr const char* kDeviceMounts = "/var/run/nvidia-container-devices";

// Tells NVIDIA's container runtime which GPUs to give the container.
void name_gpus(const Delivery& delivery, const std::vector<const ResourceOnGpu*>& gpus,
               Entry& entry) {
  std::vector<std::string> names;
  for (const ResourceOnGpu* on_gpu : gpus) {
    names.push_back(delivery.by_index ? on_gpu->index.text() : on_gpu->gpu.text);
    if (delivery.as_mounts) {
      entry.mounts.push_back({fmt::format("{}/{}", kDeviceMounts, names.back()), "/dev/null"});
    }
  }
  entry.variables.push_back(
      {"NVIDIA_VISIBLE_DEVICES", delivery.in_variable ? join(names, ",") : kDeviceMounts});
}

void name_cdi_devices(const Delivery& delivery, const std::vector<const ResourceOnGpu*>& gpus,
                      Allocation& allocation) {
  std::vector<std::string> names;
  names.reserve(gpus.size());
  for (const ResourceOnGpu* on_gpu : gpus) names.push_back(cdi_name_of(on_gpu->gpu));
  if (delivery.as_cdi_annotations) {
    allocation.annotations[delivery.annotation_prefix + "gpuslice_gpus"] = join(names, ",");
  }
  if (delivery.as_cdi_devices) allocation.cdi_devices = std::move(names);
}

// NVIDIA's hook adds device nodes behind the runtime's back, and the container loses them when the
// runtime next sets its cgroup's rules. It keeps those that the runtime knows of. One that the host
// lacks would keep the container from starting.
void pass_device_nodes(const Node& node, const std::string& root,
                       const std::vector<const ResourceOnGpu*>& gpus, Allocation& allocation) {
  for (const ResourceOnGpu* on_gpu : gpus) {
    for (const std::string& path : on_gpu->device_nodes) {
      const std::string on_host = (root == "/" ? "" : root) + path;
      if (status_of(node.host_root + on_host)) allocation.device_nodes[path] = on_host;
    }
  }
}

Sizes sizes_of(const Demand& demand, const std::vector<const ResourceOnGpu*>& gpus) {
  const Fraction share = demand.share.value_or(Fraction{});
  Sizes sizes{.mode = demand.mode.value_or(Mode::kIsolated)};
  for (const ResourceOnGpu* on_gpu : gpus) {
    sizes.grants.push_back({.gpu = on_gpu->gpu,
                            .memory = demand.memory.value_or(share.of(on_gpu->memory)),
                            .compute = demand.compute.value_or(share.of(kWholeGpu))});
  }
  return sizes;
}

}  // namespace

Allocation allocation_for(const Node& node, const Catalogue& catalogue, const Booking& booking,
                          const std::string& slice_link) {
  const Resource& resource = *catalogue.find(booking.device_ids.resource);
  const Demand& demand = booking.request.demand;
  std::vector<const ResourceOnGpu*> gpus;
  gpus.reserve(demand.gpus.size());
  for (const std::string& uuid : demand.gpus) gpus.push_back(resource.find({uuid}));

  const HostPaths host{
      .files = node.files(),
      .state = node.state,
      .slice = slice_link,
      .mps_pipe_directory = gpus.front()->mps_pipe_directory,
      .mps_shm = catalogue.delivery.mps_shm ? std::optional(node.mps_shm) : std::nullopt};
  if (demand.mode == Mode::kOverlap && host.mps_pipe_directory.empty()) {
    throw Error(Code::kMps, gpus.front()->problem, "create the pod again");
  }
  Allocation allocation{resource.unit == Unit::kGpu
                            ? unsliced_container_entry(host)
                            : container_entry(sizes_of(demand, gpus), host)};
  const Delivery& delivery = catalogue.delivery;
  if (delivery.in_variable || delivery.as_mounts) name_gpus(delivery, gpus, allocation.entry);
  if (delivery.uses_cdi()) {
    name_cdi_devices(delivery, gpus, allocation);
  } else if (delivery.device_root) {
    pass_device_nodes(node, *delivery.device_root, gpus, allocation);
  }
  return allocation;
}

}  // namespace gpuslice::kubernetes
