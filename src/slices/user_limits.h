#pragma once

#include <optional>

#include "base/units.h"

namespace gpuslice {

struct UserLimits {
  std::optional<Bytes> memory;  // over all of the user's slices and GPUs
  std::optional<int> slices;
  bool high_priority = false;  // whether the user of a system agent may ask for it
};

}  // namespace gpuslice
