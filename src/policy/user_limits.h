#pragma once

#include <string>

#include "base/error.h"
#include "slices/user_limits.h"

namespace gpuslice {

struct Holdings {
  Bytes memory = 0;
  int slices = 0;

  Holdings operator+(const Holdings& other) const {
    return {memory + other.memory, slices + other.slices};
  }
};

// Why this user may not hold so much, if they may not.
std::optional<Error> over_user_limit(const UserLimits& limits, const std::string& user,
                                     Holdings wanted);

}  // namespace gpuslice
