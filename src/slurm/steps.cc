#include "slurm/steps.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/error.h"
#include "base/files.h"
#include "base/process.h"
#include "base/text.h"

namespace gpuslice::slurm {
namespace {

constexpr std::string_view kExternStep = "4294967292";

// Whether the kernel says that nobody listens there. Any other failure proves nothing.
bool refuses(int socket_type, const Fd& directory, const std::string& name) {
  const Fd caller(socket(AF_UNIX, socket_type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!caller) return false;
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format("/proc/self/fd/{}/{}", directory.get(), name)
      .copy(address.sun_path, sizeof address.sun_path - 1);
  return connect(caller.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0 &&
         (errno == ECONNREFUSED || errno == ENOENT);
}

// A slurmstepd that was killed leaves its socket. Linux answers a datagram socket with "wrong type"
// only if the stream socket is live, which tells the two apart without disturbing the slurmstepd.
// gVisor refuses the datagram socket either way, so a refusal is checked by really connecting.
bool is_listening(const Fd& directory, const std::string& name) {
  return !refuses(SOCK_DGRAM, directory, name) || !refuses(SOCK_STREAM, directory, name);
}

}  // namespace

Activity activity_of(JobId job, const std::string& spool_directory, const std::string& node) {
  // Throws, since a directory that is missing must not look like one with no steps.
  const Fd directory = open_file(spool_directory, O_RDONLY | O_DIRECTORY);
  const std::string prefix = fmt::format("{}_{}.", node, job);
  Activity activity = Activity::kNone;
  for (const std::string& name : list_directory(spool_directory)) {
    if (!name.starts_with(prefix) || !is_listening(directory, name)) continue;
    if (name.substr(prefix.size()) != kExternStep) return Activity::kStep;
    activity = Activity::kAllocation;
  }
  return activity;
}

// It calls itself "slurmstepd: [12.0]".
std::optional<JobId> job_of_parent() {
  const auto parent = parent_of(Process::self());
  const auto title = words(parent ? join(parent->command(), " ") : "", " [.");
  if (title.size() < 2 || title[0] != "slurmstepd:") return std::nullopt;
  return parse_integer<JobId>(title[1]);
}

}  // namespace gpuslice::slurm
