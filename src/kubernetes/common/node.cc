#include "kubernetes/common/node.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/signalfd.h>

#include <csignal>

#include "base/error.h"
#include "base/files.h"

namespace gpuslice::kubernetes {

Fd lock_directory(const std::string& path, Deadline deadline) {
  Fd directory = open_file(path, O_RDONLY | O_DIRECTORY);
  const auto take = [&] { return flock(directory.get(), LOCK_EX | LOCK_NB) == 0; };
  return deadline.ask_until(take, 100ms) ? std::move(directory) : Fd();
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
