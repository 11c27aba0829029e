#pragma once

#include "base/text.h"
#include "protocol/status.h"

namespace gpuslice::cli {

// What `ls` and `top` say of a slice's priority, idleness and suspension; empty if there is
// nothing. "suspended, 13 GiB in host memory, idle for 4m10s, waiting for its next CUDA call"
inline std::string suspension_note(const SliceStatus& slice) {
  std::vector<std::string> parts;
  if (slice.ended) return {};
  if (slice.waiting_for) parts.emplace_back(name_of(slice.state));
  if (slice.priority != Priority::kNormal) {
    parts.push_back(fmt::format("priority {}", name_of(slice.priority)));
  }
  if (slice.memory_on_host > 0) {
    parts.push_back(format_size(slice.memory_on_host) + " in host memory");
  }
  if (const auto idle = static_cast<std::int64_t>(slice.idle_seconds.value_or(0)); idle > 0) {
    parts.push_back("idle for " + format_duration(std::chrono::seconds(idle)));
  }
  if (slice.waiting_for) parts.push_back("waiting for " + *slice.waiting_for);
  return join(parts, ", ");
}

}  // namespace gpuslice::cli
