#include "kubernetes/common/node.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/process.h"

namespace gpuslice::kubernetes {

Fd lock_directory(const std::string& path, Deadline deadline) {
  Fd directory = open_file(path, O_RDONLY | O_DIRECTORY);
  const auto take = [&] { return flock(directory.get(), LOCK_EX | LOCK_NB) == 0; };
  return deadline.ask_until(take, 100ms) ? std::move(directory) : Fd();
}

// A mount is listed by its path within its filesystem, of which only the end is known here. That
// is enough, since a slice's number never repeats.
bool is_mounted(const std::string& slice_directory) {
  const std::string ending =
      fmt::format("/{}/{} ", base_name(parent_path(slice_directory)), base_name(slice_directory));
  // A busy node has thousands of processes that all see the same thousand mounts. A list starts
  // with a mount's ID, which no other namespace has; ns/mnt would need a capability to read.
  constexpr std::size_t kStart = 256;
  std::set<std::string> seen;
  return std::ranges::any_of(all_processes(), [&](const ProcessEntry& entry) {
    const std::string path = fmt::format("/proc/{}/mountinfo", entry.process.pid);
    const auto start = read_file(path, kStart);
    if (!start || seen.contains(*start)) return false;
    const auto mounts = read_file(path);
    if (mounts) seen.insert(mounts->substr(0, kStart));
    return mounts && mounts->find(ending) != std::string::npos;
  });
}

Fd watch_for_termination() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  Fd watch(signalfd(-1, &signals, SFD_CLOEXEC));
  if (!watch) throw_errno("watch for", "signals");
  return watch;
}

}  // namespace gpuslice::kubernetes
