// What the agent's configuration and GPUs come to, as Kubernetes resources.
#pragma once

#include <string>
#include <vector>

#include "kubernetes/common/offering.h"
#include "policy/capacity.h"

namespace gpuslice::kubernetes {

// What one device ID stands for.
enum class Unit { kGpu, kTimeSlice, kCappedTimeSlice, kReplica, kGib };

// One GPU's part of a resource.
struct ResourceOnGpu {
  GpuUuid gpu;
  GpuIndex index;
  std::vector<std::string> device_nodes;
  int units = 1;
  Bytes memory = 0;     // what slices could have, if there were no programs outside gpuslice
  Bytes unmanaged = 0;  // what such programs hold
  std::string mps_pipe_directory;
  std::string problem;  // why none of it is on offer
};

struct Resource {
  std::string name;
  Unit unit = Unit::kGpu;
  Mode mode = Mode::kIsolated;
  bool one_each = false;            // a container may have only one unit
  bool packed = false;              // fill one GPU before the next
  std::vector<ResourceOnGpu> gpus;  // by index

  bool is_enforced() const { return unit != Unit::kGpu && unit != Unit::kTimeSlice; }
  Piece piece_of(const ResourceOnGpu& gpu) const {
    return {.per_gpu = gpu.units,
            .memory = unit == Unit::kGib ? std::optional(kGiB) : std::nullopt};
  }
  const ResourceOnGpu* find(const GpuUuid& gpu) const;
};

// How the container runtime is told of a container's GPUs, and what else goes in with them.
struct Delivery {
  bool in_variable = true;
  bool as_mounts = false;
  bool by_index = false;
  bool as_cdi_devices = false;
  bool as_cdi_annotations = false;
  std::string annotation_prefix;
  std::optional<std::string> device_root;  // where the host has /dev, if nodes are to be passed
  bool mps_shm = false;

  bool uses_cdi() const { return as_cdi_devices || as_cdi_annotations; }
};

struct Catalogue {
  std::string fingerprint;
  std::vector<Resource> resources;
  Delivery delivery;
  std::vector<std::string> unknown_gpus;  // "SETTING: GPU" for each that is not on this node

  const Resource* find(const std::string& name) const;
  void withdraw(const std::string& why);
};

// Throws like require_settled, and Error(kInvalid) for settings that it cannot read.
Catalogue make_catalogue(const protocol::Configuration& configuration,
                         const std::vector<GpuStatus>& gpus);

// A pod may have any uid, so only MPS that serves every user will do for one. Throws Error(kMps) if
// the demand needs that, and this configuration does not have it.
void require_mode_for_pods(const Demand& demand, const protocol::Configuration& configuration);

// IDs are NVIDIA's: the GPU's UUID, and for a part of one "::" and a number from 0.
std::string device_id(const Resource& resource, const GpuUuid& gpu, int number);
GpuUuid gpu_of(const std::string& id);

}  // namespace gpuslice::kubernetes
