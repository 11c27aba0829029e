#pragma once

#include <string>

#include "base/error.h"
#include "slices/slice.h"
#include "slices/user_limits.h"

namespace gpuslice {

struct Holdings {
  Bytes memory = 0;
  int slices = 0;
  std::int64_t compute = 0;  // as counted_compute() has it

  Holdings operator+(const Holdings& other) const {
    return {memory + other.memory, slices + other.slices, compute + other.compute};
  }
};

// What counts against a user's limit: all that the job could use.
constexpr Compute counted_compute(Compute granted, bool burst) {
  return granted == 0 || burst ? kWholeGpu : granted;
}

// Of one slice.
Holdings holdings_for(const std::vector<Grant>& grants, bool burst);

// For a member of two groups: of each limit, the higher.
UserLimits more_generous(const UserLimits& one, const UserLimits& other);

// Why this user may not hold so much, if they may not.
std::optional<Error> over_user_limit(const UserLimits& limits, const std::string& user,
                                     Holdings wanted);

}  // namespace gpuslice
