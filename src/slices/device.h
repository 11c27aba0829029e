// What can be sliced.
#pragma once

#include <optional>
#include <string>

#include "base/gpu_uuid.h"

namespace gpuslice {

// What a device and its driver allow. nvidia/ works these out, so that no other code has to know
// which model or release brought what.
struct Capabilities {
  std::string why_no_slices;  // empty if it can be sliced
  std::string why_no_mps;     // empty if MPS can hold a job to its share there
  int mps_clients = 48;       // the most that one server takes
};

struct Device {
  GpuUuid uuid;
  int index = 0;             // NVML's, which follows the PCI bus
  std::optional<int> minor;  // of /dev/nvidiaN
  std::string name;
  Capabilities can;
};

}  // namespace gpuslice
