#include "ui/remark.h"

#include <cerrno>
#include <csignal>

#include "base/text.h"

namespace gpuslice::cli {

// SIGPIPE is held back and then taken, not ignored, because a job inherits how it is handled.
void write_remark(int stream, std::string_view text) noexcept {
  sigset_t broken_pipe;
  sigset_t before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  while (!text.empty()) {
    const ssize_t count = write(stream, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(count);
    } else if (errno != EINTR) {
      const timespec at_once{};
      if (errno == EPIPE) sigtimedwait(&broken_pipe, nullptr, &at_once);
      break;
    }
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void remark(std::string_view line, int stream) { write_remark(stream, printable(line) + '\n'); }

}  // namespace gpuslice::cli
