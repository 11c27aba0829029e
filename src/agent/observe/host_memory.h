// How much of the host's memory a job could still take. A checkpoint that finds too little has the
// kernel kill something.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/process.h"
#include "base/units.h"

namespace gpuslice {

struct HostRoom {
  Bytes free = 0;
  std::string where;  // that has no more: "the host", or "its cgroup /system.slice"
};

// The least of what the machine has available, and what is left under the limit of each cgroup that
// one of the processes is in or below. File pages count as free, since the kernel drops them first.
// It reads files below `root`, so it may block, and it throws if the machine does not say.
HostRoom host_room_for(const std::vector<Process>& processes, const std::string& root = "");
using MeasureHost = std::function<HostRoom(const std::vector<Process>&)>;

}  // namespace gpuslice
