#pragma once

#include <string>
#include <string_view>

namespace gpuslice {

// A GPU's identity. CUDA ordinals, NVML indices and minor numbers all differ between observers.
struct GpuUuid {
  std::string text;  // "GPU-…", or "MIG-…" for a MIG instance, as NVML spells it

  static bool has_prefix(std::string_view name) {
    return name.starts_with("GPU-") || name.starts_with("MIG-");
  }
  bool is_instance() const { return text.starts_with("MIG-"); }
  // All that CUDA is sure to tell of it.
  std::string_view digits() const {
    return std::string_view(text).substr(has_prefix(text) ? 4 : 0);
  }
  auto operator<=>(const GpuUuid&) const = default;
};

}  // namespace gpuslice
