#include "protocol/state_directory.h"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <filesystem>

#include "base/environment.h"
#include "base/error.h"
#include "base/files.h"
#include "base/socket.h"

namespace gpuslice {

StateDirectory StateDirectory::for_system() {
  return StateDirectory(absolute_path(variable(kVariable).value_or(kSystemPath)));
}

StateDirectory StateDirectory::personal() {
  return StateDirectory(fmt::format("/tmp/gpuslice-{}", geteuid()));
}

StateDirectory StateDirectory::for_client() {
  // A system agent leaves its socket in place while it restarts, if it has any jobs.
  StateDirectory system = for_system();
  if (variable(kVariable) || status_of(system.socket())) return system;
  const bool is_there_but_silent = !system.knock(0, Deadline(5s));
  return is_there_but_silent || status_of(system.socket()) ? system : personal();
}

// A home directory may be shared by several machines.
std::string StateDirectory::lasting_directory() const {
  if (path_ != personal().path()) return variable(kVariable) ? path_ : "/var/lib/gpuslice";
  std::string base = variable("XDG_STATE_HOME").value_or("");
  if (!base.starts_with('/')) {
    // Under sudo, HOME can be another user's.
    const std::string home = variable("HOME").value_or("");
    const std::optional<FileStatus> status = status_of(home);
    if (!status || status->st_uid != geteuid()) return path_;
    base = home + "/.local/state";
  }
  utsname system{};
  uname(&system);
  return fmt::format("{}/gpuslice/{}", base, system.nodename);
}

// Containers can share these names and not their files, so it tells file systems apart too.
std::string StateDirectory::door(uid_t agent) const {
  std::error_code ignored;
  const std::string place = std::filesystem::weakly_canonical(path_, ignored);
  const dev_t device = identity_of(parent_path(place)).value_or(FileIdentity()).first;
  return fmt::format("gpuslice/{}/{}/{:x}", agent, device, std::hash<std::string>()(place));
}

bool StateDirectory::knock(uid_t agent, Deadline deadline) const {
  const Fd connection = connect_to_name(door(agent));
  if (!connection) return true;
  const std::optional<Peer> peer = peer_of(connection.get());
  if (peer && peer->uid != agent) return true;         // Anybody can take a name.
  return deadline.wait_for(connection.get(), POLLIN);  // The agent hangs up when it is done.
}

void StateDirectory::claim() const {
  make_directory(path_, 0700);
  struct stat link {};
  struct stat target {};
  if (lstat(path_.c_str(), &link) != 0 || stat(path_.c_str(), &target) != 0) {
    throw_errno("use", path_);
  }
  const auto refuse = [&](const char* why) {
    throw Error(Code::kDenied, fmt::format("the state directory {} {}", path_, why),
                fmt::format("set {} to a private directory", kVariable));
  };
  if (!S_ISDIR(target.st_mode)) refuse("is not a directory");
  if (target.st_uid != geteuid() || (link.st_uid != geteuid() && link.st_uid != 0)) {
    refuse("belongs to another user");
  }
  if ((target.st_mode & S_IWOTH) != 0) refuse("can be written by other users");
}

bool StateDirectory::allows_agent_on_demand() const {
  struct stat status {};
  const bool roots = geteuid() != 0 && stat(path_.c_str(), &status) == 0 && status.st_uid == 0;
  return path_ != kSystemPath && !roots;
}

}  // namespace gpuslice
