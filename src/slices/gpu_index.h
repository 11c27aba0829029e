#pragma once

#include <fmt/core.h>

#include <optional>
#include <string>
#include <string_view>

#include "base/text.h"

namespace gpuslice {

// A device's number as nvidia-smi has it, for people: "0" for a GPU, and "0:1" for a MIG instance.
struct GpuIndex {
  int gpu = 0;  // NVML's, which follows the PCI bus
  std::optional<int> instance;

  GpuIndex() = default;
  GpuIndex(int of_gpu,
           std::optional<int> of_instance = std::nullopt)  // NOLINT: A GPU's is a number.
      : gpu(of_gpu), instance(of_instance) {}

  // Nothing for any other text. A longer run of digits is the start of a UUID.
  static std::optional<GpuIndex> parse(std::string_view text) {
    const auto number = [](std::string_view digits) {
      return digits.size() <= 3 && !digits.starts_with('-') ? parse_integer<int>(digits)
                                                            : std::nullopt;
    };
    const std::size_t colon = text.find(':');
    const auto first = number(text.substr(0, colon));
    const auto second = colon != text.npos ? number(text.substr(colon + 1)) : std::nullopt;
    if (!first || (colon != text.npos && !second)) return std::nullopt;
    return GpuIndex(*first, second);
  }

  std::string text() const {
    return instance ? fmt::format("{}:{}", gpu, *instance) : std::to_string(gpu);
  }
  auto operator<=>(const GpuIndex&) const = default;
};

}  // namespace gpuslice

template <>
struct fmt::formatter<gpuslice::GpuIndex> {
  static constexpr auto parse(format_parse_context& context) { return context.begin(); }
  static auto format(const gpuslice::GpuIndex& index, format_context& context) {
    return fmt::format_to(context.out(), "{}", index.text());
  }
};
