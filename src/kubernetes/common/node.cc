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

// kubelet would take a second plugin's registration, and never tell the first. Beside the DRA
// driver, a plugin would offer the same memory again.
Fd take_node(const Node& node) {
  make_directory(node.directory, 0755);
  Fd lock = lock_directory(node.directory, Deadline(2s));
  if (!lock) {
    throw Error(Code::kExists, fmt::format("another plugin is using {}", node.directory),
                "run only one device plugin or DRA driver on a node");
  }
  node.files().install();
  return lock;
}

void make_rounds(const Fd& termination, const std::function<void()>& round) {
  do {
    round();
  } while (!Deadline(500ms).wait_for(termination.get(), POLLIN));
}

// The runtime reads every spec again whenever one is written.
void provide_cdi_spec(const std::string& path, const std::string& text) {
  if (read_file(path, text.size() + 1) == text) return;
  make_directory(parent_path(path), 0755);
  replace_file(path, text, 0644);
}

}  // namespace gpuslice::kubernetes
