#pragma once

#include <optional>
#include <string_view>

namespace gpuslice {

// Who goes first in the queue and for spare GPU time, and who may have whom suspended.
enum class Priority { kLow = -1, kNormal = 0, kHigh = 1 };

constexpr std::string_view name_of(Priority priority) {
  if (priority == Priority::kNormal) return "normal";
  return priority == Priority::kLow ? "low" : "high";
}

constexpr std::optional<Priority> priority_named(std::string_view name) {
  for (const Priority priority : {Priority::kLow, Priority::kNormal, Priority::kHigh}) {
    if (name == name_of(priority)) return priority;
  }
  return std::nullopt;
}

}  // namespace gpuslice
