#pragma once

#include "agent/loop.h"
#include "base/files.h"

namespace gpuslice {

// Accepts connections. In a shortage they wait in the kernel, and the loop does not spin.
class Listener {
 public:
  using OnConnection = std::function<void(Fd)>;

  Listener(Loop& loop, Fd socket, OnConnection on_connection);
  // At a path, in place of whatever is there.
  Listener(Loop& loop, const std::string& path, mode_t mode, OnConnection on_connection);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  bool is_at(const std::string& path) const { return file_ && identity_of(path) == file_; }

 private:
  void accept_some();
  void pause();

  Loop& loop_;
  Fd socket_;
  std::optional<FileIdentity> file_;
  OnConnection on_connection_;
  Watch watch_;
};

}  // namespace gpuslice
