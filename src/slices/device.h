// What can be sliced.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/gpu_uuid.h"
#include "base/units.h"
#include "slices/gpu_index.h"

namespace gpuslice {

// What a device and its driver allow. nvidia/ works these out, so that no other code has to know
// which model or release brought what.
struct Capabilities {
  std::string why_no_slices;      // empty if it can be sliced
  std::string why_no_mps;         // empty if MPS can hold a job to its share there
  int mps_clients = 48;           // the most that one server takes
  std::string why_no_driver_cap;  // empty if the driver may be able to cap a cgroup's memory there

  bool operator==(const Capabilities&) const = default;
};

// A compute instance that an administrator has made, and the GPU instance that it is in.
struct MigInstance {
  GpuUuid parent;
  int gpu_instance = 0;  // NVML's IDs
  int compute_instance = 0;
  std::string profile;  // "3g.40gb", or "1c.3g.40gb" for part of a GPU instance
  // What a process must be able to open beside its parent's nodes. Empty if the driver does not
  // say.
  std::vector<std::string> device_nodes;
  int mps_clients = 0;  // its part of what a whole GPU's server takes

  bool is_among(const std::vector<std::string>& nodes) const {
    return std::ranges::all_of(device_nodes, [&](const std::string& node) {
      return std::ranges::count(nodes, node) != 0;
    });
  }
  bool operator==(const MigInstance&) const = default;
};

enum class MemoryKind {
  kOwn,
  kHosts,     // An integrated GPU has none but the host's, and NVML has no totals for it (GB10).
  kNumaNode,  // Linux manages it, so it can stay counted as used after it is freed (GH200).
};

// A GPU, or a MIG instance. A GPU that has instances is no device itself.
struct Device {
  GpuUuid uuid;
  GpuIndex index;
  std::optional<int> minor;  // of /dev/nvidiaN, which for an instance is its parent's
  std::string name;
  Capabilities can;
  std::optional<MigInstance> mig;
  // Compute instances draw on the memory of their GPU instance. Each is given the part of it that
  // it has of the compute, so that no byte is promised twice, even to an instance that is made
  // later.
  Fraction part_of_memory;
  MemoryKind memory_kind = MemoryKind::kOwn;
  // For choosing among GPUs. Each is empty if the driver does not say.
  std::string compute_capability;  // "8.0"
  std::string driver_version;      // "595.45.04"
  std::string cuda_version;        // "13.2", the latest that the driver supports
  std::string pci_bus_id;          // "0000:3b:00.0"

  // Whether others have a right to some of the memory that a job here can reach.
  bool shares_memory() const {
    return !part_of_memory.is_whole() || memory_kind == MemoryKind::kHosts;
  }
  // The same for all devices that draw on the same memory, and for no others.
  std::string memory_name() const {
    return part_of_memory.is_whole() || !mig
               ? uuid.text
               : fmt::format("{}/{}", mig->parent.text, mig->gpu_instance);
  }
  bool operator==(const Device&) const = default;
};

// What a configuration may call a device by. To name a GPU is to name each of its instances.
inline std::vector<std::string> names_of(const GpuUuid& uuid, const GpuIndex& index,
                                         const std::optional<GpuUuid>& parent) {
  if (!parent) return {"all", uuid.text, index.text()};
  return {"all", uuid.text, index.text(), parent->text, std::to_string(index.gpu)};
}

}  // namespace gpuslice
