#pragma once

#include <optional>

#include "mps/directory.h"
#include "mps/protocol2.h"

namespace gpuslice::mps {

inline constexpr const char* kPipeRole = "pipe directory";
inline constexpr const char* kLogRole = "log directory";

// Throws as Daemon::check_path does. Nothing if the directory is not there.
std::optional<Directory> find_pipe_directory(const Site& site);

// One caller's turn to talk to a daemon.
//
// MPS drops a caller who arrives while another is connected, so callers queue on a lock. Whoever
// can read the directory can hold that lock, so the wait ends after `timeout`: MPS never runs a
// command that it drops, and the protocol tries again.
class Turn {
 public:
  Turn(const Site& site, Milliseconds timeout)
      : directory_(find_pipe_directory(site)), protocol_(site) {
    if (directory_) directory_->lock(Deadline(timeout));
  }
  Turn(const Site& site, Deadline deadline) : Turn(site, deadline.left() / 2) {}

  const Protocol2* operator->() const { return &protocol_; }

 private:
  std::optional<Directory> directory_;
  Protocol2 protocol_;
};

}  // namespace gpuslice::mps
