#include "kubernetes/plugin/container.h"

#include "base/text.h"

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

Entry entry_for(const Node& node, const Catalogue& catalogue, const Booking& booking,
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
  Entry entry = resource.unit == Unit::kGpu ? unsliced_container_entry(host)
                                            : container_entry(sizes_of(demand, gpus), host);
  name_gpus(catalogue.delivery, gpus, entry);
  return entry;
}

}  // namespace gpuslice::kubernetes
