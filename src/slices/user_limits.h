#pragma once

#include <chrono>
#include <optional>

#include "base/units.h"

namespace gpuslice {

struct UserLimits {
  std::optional<Bytes> memory;  // over all of the user's slices and GPUs
  std::optional<int> slices;
  bool high_priority = false;      // whether the user of a system agent may ask for it
  std::optional<Compute> compute;  // over all of them, so it can be more than one GPU's
  std::optional<std::chrono::milliseconds> run_time;  // of each job
};

}  // namespace gpuslice
