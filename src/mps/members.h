// Which processes belong to a pipe directory.
//
// Anybody can write the pid file or take control_lock, so those are only hints. Clients name the
// directory in their environment too, so that is not enough either. A member
//   - runs as a user who could own the directory's daemon,
//   - is MPS's daemon or server, and
//   - was started for this very directory (the same inode, as seen from its own root), or is a
//     server whose parent was.
#pragma once

#include <optional>
#include <vector>

#include "base/process.h"
#include "mps/directory.h"
#include "mps/site.h"

namespace gpuslice::mps {

inline constexpr const char* kPidFile = "nvidia-cuda-mps-control.pid";

// Whether it is one of MPS's programs, by its short name. Reading that cannot block.
bool runs_mps(const Process& process);

struct Members {
  std::vector<Process> daemons;  // more than one only while one of them forks or fails to start
  std::vector<Process> servers;

  bool empty() const { return daemons.empty() && servers.empty(); }
};

// `directory` is nothing if it has been removed, which its processes can outlive.
Members find_members(const Site& site, const std::optional<Directory>& directory);

// Looks through all processes only if neither the lock's holder nor the pid file leads to it.
std::optional<Process> find_daemon(const Site& site, const std::optional<Directory>& directory);

}  // namespace gpuslice::mps
