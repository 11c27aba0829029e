#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace gpuslice {

// Where a slice is in its life. The agent's RunningSlice owns the changes.
enum class SliceState {
  kRunning,
  kStopping,  // its processes are being told to end
  kEnding,    // the job is over, but some of its processes still hold a GPU
  kEnded,
  kSuspending,  // its state is being moved to the host; it still holds its room
  kSuspended,   // it holds nothing on its GPUs
  kResuming,    // it has its room again, and its state is being moved back
  kKept,        // it has ended, and its room waits for the next job of its name
  kUnknown,     // one that a later release has added
};

inline constexpr std::array<std::string_view, 9> kSliceStateNames{
    "running",   "stopping", "ending", "ended",  "suspending",
    "suspended", "resuming", "kept",   "unknown"};

constexpr std::string_view name_of(SliceState state) {
  return kSliceStateNames.at(static_cast<std::size_t>(state));
}

constexpr SliceState slice_state_named(std::string_view name) {
  const auto* found = std::find(kSliceStateNames.begin(), kSliceStateNames.end() - 1, name);
  return static_cast<SliceState>(found - kSliceStateNames.begin());
}

}  // namespace gpuslice
