// Reading and editing the command line of Docker, podman, nerdctl or Enroot.
#pragma once

#include "entry/entry.h"

namespace gpuslice::containers {

// MPS serves one user, and wants its clients in the host's IPC namespace. So a container is in mode
// overlap only if it asks to be.
inline constexpr Mode kContainersMode = Mode::kIsolated;

struct EngineCommand {
  enum class Kind {
    kRun,          // starts a container, and lasts as long as that
    kDetachedRun,  // starts one, and returns
    kCreate,
    kCompose,
    kExisting,  // starts or enters a container whose mounts are settled
    kEnrootStart,
  };

  Kind kind = Kind::kRun;
  std::string title;          // "docker run"
  std::size_t options = 0;    // the index of the first word after the verb
  std::string name;           // of the container, if it is given one
  std::string gpus;           // that it is given, as a list for NVIDIA_VISIBLE_DEVICES
  bool has_device = false;    // of ours
  bool mounts_slice = false;  // by hand
};

// Nothing for a command that starts no container. It sees through sudo, env and their like.
std::optional<EngineCommand> find_engine_command(const std::vector<std::string>& command);

// The value of Docker's --mount.
std::string mount_option(const Mount& mount);
// As Enroot reads it: with spaces in a file, and with colons as the value of its --mount.
std::string fstab_line(const Mount& mount, char separator);

}  // namespace gpuslice::containers
