#pragma once

#include <sys/types.h>

#include <string>

#include "base/error.h"
#include "config/config.h"

namespace gpuslice {

// The login name, or the number if there is none. Remembered, since a look-up may cross a network.
std::string user_name(uid_t uid);

struct Holdings {
  Bytes memory = 0;
  int slices = 0;

  Holdings operator+(const Holdings& other) const {
    return {memory + other.memory, slices + other.slices};
  }
};

// Why the configuration does not let this user hold so much, if it does not.
std::optional<Error> over_user_limit(const Config& config, uid_t uid, Holdings wanted);

}  // namespace gpuslice
