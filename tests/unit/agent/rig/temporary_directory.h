#pragma once

#include <unistd.h>

#include <cstdlib>

#include "base/error.h"
#include "base/files.h"

namespace gpuslice::rig {

// In memory where that is possible, as /run is.
class TemporaryDirectory {
 public:
  TemporaryDirectory() {
    if (mkdtemp(path_.data()) == nullptr) throw_errno("create", path_);
  }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() { remove_tree(path_); }

  const std::string& path() const { return path_; }

 private:
  std::string path_ =
      fmt::format("{}/gpuslice-test-XXXXXX", access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp");
};

}  // namespace gpuslice::rig
