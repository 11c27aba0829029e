#include "base/log.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <ctime>
#include <mutex>

#include "base/deadline.h"
#include "base/text.h"

namespace gpuslice {
namespace {

// A terminal polls as writable with less room than a line. It is opened again, since the shell
// shares stderr's flags.
int destination() {
  constexpr int kFlags = O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
  static const int terminal = isatty(STDERR_FILENO) != 0 ? open("/proc/self/fd/2", kFlags) : -1;
  return terminal >= 0 ? terminal : STDERR_FILENO;
}

}  // namespace

void log_line(std::string_view message) {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  std::tm utc{};
  std::array<char, 32> stamp{};
  std::strftime(stamp.data(), stamp.size(), "%FT%T", gmtime_r(&now.tv_sec, &utc));
  const std::string prefix = fmt::format("{}.{:03}Z ", stamp.data(), now.tv_nsec / 1'000'000);

  static std::mutex mutex;
  static std::size_t dropped = 0;
  const std::lock_guard lock(mutex);
  std::string text;
  if (dropped > 0) text = fmt::format("{}{} line(s) could not be written\n", prefix, dropped);
  text += prefix + printable(message);
  // A pipe that polls as writable takes this much without blocking.
  text.resize(std::min<std::size_t>(text.size(), PIPE_BUF - 1));
  text += '\n';
  const bool written = Deadline(0ms).wait_for(destination(), POLLOUT) &&
                       write(destination(), text.data(), text.size()) > 0;
  dropped = written ? 0 : dropped + 1;
}

}  // namespace gpuslice
