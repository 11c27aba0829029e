// What puts a container into a slice.
//
// A container's own variables override ours, and a process can drop them all. So the limits rest on
// mounts alone: the loader reads /etc/ld.so.preload, and the library looks at a fixed path.
#pragma once

#include "entry/entry.h"
#include "protocol/state_directory.h"

namespace gpuslice {

// The incident of a container's slice that has been stopped. Its hook knows it by its text.
inline constexpr const char* kContainerStopped = "its container was stopped by gpuslice";

inline constexpr const char* kPreloadList = "/etc/ld.so.preload";
std::string container_ledger();  // where a container has its slice's

// A directory on the host, with the files that are mounted into every container that has a slice.
class ContainerFiles {
 public:
  explicit ContainerFiles(std::string directory) : directory_(std::move(directory)) {}

  // Throws unless a container could load the library from there. Running containers keep the copy
  // that they have mounted.
  void install() const;
  void remove() const;

  std::string library() const;
  std::string preload_list() const;

 private:
  std::string directory_;
};

// What a container's slice will be. A runtime asks for the edits before the slice is granted.
struct Sizes {
  std::vector<Grant> grants;
  Mode mode = Mode::kIsolated;
};

struct HostPaths {
  ContainerFiles files;
  StateDirectory state;
  std::string slice;  // must lead to the slice's directory by the time that the container starts
  // These are for mode overlap. The second is what the daemons have as /dev/shm, if it is wanted.
  std::string mps_pipe_directory;
  std::optional<std::string> mps_shm;
};

// It does not give the container its GPUs' devices or the driver.
Entry container_entry(const Sizes& sizes, const HostPaths& host);

// For a container that has whole GPUs, and gets no quota library, so that it can run MPS or
// gpuslice itself. It has only a mount by which is_mounted() can tell that it is running.
Entry unsliced_container_entry(const HostPaths& host);

// For an engine that runs on the host, and so can mount the installed files. They throw if a file
// is missing, or the slice has ended.
std::vector<Mount> library_mounts();
// Those, and the slice's own. The preload list comes first and the ledger last.
std::vector<Mount> slice_mounts(const std::string& slice_directory);

// Stands where a slice is yet to be mounted. If none ever is, the library refuses to start CUDA.
Mount slice_placeholder();

// Whether any process that this one can see has that slice's directory mounted.
bool is_mounted(const std::string& slice_directory);

}  // namespace gpuslice
