// gpuslice's files on a node. Every path is the same in the plugin's container as on the host.
#pragma once

#include <string>

#include "base/deadline.h"
#include "base/fd.h"
#include "entry/container.h"
#include "protocol/state_directory.h"

namespace gpuslice::kubernetes {

struct Node {
  StateDirectory state = StateDirectory::for_system();
  // Not in the agent's directory, because /run is often mounted noexec.
  std::string directory = "/var/lib/gpuslice";
  std::string kubelet = "/var/lib/kubelet";
  std::string mps_shm = "/dev/shm";  // what the MPS daemons have as /dev/shm

  std::string bookings() const { return directory + "/bookings"; }
  ContainerFiles files() const { return ContainerFiles(directory); }
};

// The lock that the agent and the plugin each hold on their own directory. Empty at the deadline.
Fd lock_directory(const std::string& path, Deadline deadline);

// Takes over SIGINT and SIGTERM, and becomes readable on either. Call it before starting threads.
Fd watch_for_termination();

}  // namespace gpuslice::kubernetes
