// gpuslice's files on a node. Its own have the same paths in its containers as on the host.
#pragma once

#include <functional>
#include <string>

#include "base/deadline.h"
#include "base/fd.h"
#include "entry/cdi.h"
#include "entry/container.h"
#include "protocol/state_directory.h"

namespace gpuslice::kubernetes {

struct Node {
  StateDirectory state = StateDirectory::for_system();
  // Not in the agent's directory, because /run is often mounted noexec.
  std::string directory = "/var/lib/gpuslice";
  std::string kubelet = "/var/lib/kubelet";
  std::string mps_shm = "/dev/shm";  // what the MPS daemons have as /dev/shm
  std::string host_root;             // under which the host's device nodes and CDI specs are seen

  std::string bookings() const { return directory + "/bookings"; }
  std::string claims() const { return directory + "/claims"; }
  std::string cdi_specs() const { return host_root + cdi::kDynamicDirectory; }
  std::string gpu_spec() const { return cdi_specs() + "/k8s.gpuslice.io-gpu.json"; }
  ContainerFiles files() const { return ContainerFiles(directory); }
};

// The lock that the agent and the plugin each hold on their own directory. Empty at the deadline.
Fd lock_directory(const std::string& path, Deadline deadline);

// Takes over SIGINT and SIGTERM, and becomes readable on either. Call it before starting threads.
Fd watch_for_termination();

// Makes this process the node's one front end for as long as the result is open, and installs the
// files that containers need.
Fd take_node(const Node& node);

// Calls `round` twice a second until `termination` is readable.
void make_rounds(const Fd& termination, const std::function<void()>& round);

// Writes a spec for the container runtime, unless it is there already.
void provide_cdi_spec(const std::string& path, const std::string& text);

}  // namespace gpuslice::kubernetes
