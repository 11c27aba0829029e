#include "mps/members.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice::mps {
namespace {

enum class Role { kOther, kDaemon, kServer };

Role role_of(const Process& process) {
  // The short name comes first because reading it cannot block; a command line is in the process's
  // memory, which may be locked inside a driver.
  if (!runs_mps(process)) return Role::kOther;
  const std::vector<std::string> command = process.command();
  const std::string program = command.empty() ? "" : base_name(command[0]);
  if (program == "nvidia-cuda-mps-server") return Role::kServer;
  const bool serves = std::any_of(command.begin(), command.end(), [](const std::string& argument) {
    return argument == "-d" || argument == "-f";
  });
  return program == kControlProgram && serves ? Role::kDaemon : Role::kOther;
}

bool is_file(const std::string& path, const FileStatus& file) {
  return identity_of(path) == FileIdentity(file.st_dev, file.st_ino);
}

class Proof {
 public:
  Proof(const Site& site, const std::optional<Directory>& directory)
      : site_(site), directory_(directory) {}

  bool is_daemon(const Process& process) const {
    const auto uid = process.uid();
    const bool is_owner = !site_.account && directory_ && uid == directory_->status().st_uid;
    return (uid == user() || is_owner) && was_started_here(process);
  }

  bool is_server(const Process& process, const std::vector<Process>& daemons) const {
    // Root's daemon runs each server as the user whom it serves.
    if (user() != 0 && process.uid() != user()) return false;
    const auto parent = parent_of(process);
    return std::find(daemons.begin(), daemons.end(), parent) != daemons.end() ||
           was_started_here(process);
  }

 private:
  uid_t user() const { return site_.account ? site_.account->uid : geteuid(); }

  bool was_started_here(const Process& process) const {
    const std::string proc = fmt::format("/proc/{}", process.pid);
    const std::string named = process.environment().get(kPipeVariable).value_or("");
    bool proven = false;
    if (!named.starts_with('/')) {
      proven = holds_lock_file(proc);
    } else if (absolute_path(named) == site_.pipe_directory &&
               leads_to_same_place(proc, site_.pipe_directory)) {
      proven = true;  // even if the directory has been removed or made again
    } else if (directory_ && (!site_.account || absolute_path(named) == site_.pipe_directory)) {
      proven = is_file(fmt::format("{}/root{}", proc, named), directory_->status());
    }
    return proven && process.alive();
  }

  // Whether as much of the path as exists is the same from the process's root as from ours. A
  // daemon that a keeper started has other mounts, and shares only the state directory.
  static bool leads_to_same_place(const std::string& proc, const std::string& path) {
    const std::string theirs = fmt::format("{}/root{}", proc, path);
    if (const auto ours = status_of(path)) return is_file(theirs, *ours);
    return !status_of(theirs) && path != "/" && leads_to_same_place(proc, parent_path(path));
  }

  // For a daemon that was given a relative path, or none and so took NVIDIA's default.
  bool holds_lock_file(const std::string& proc) const {
    if (!directory_ || site_.account) return false;
    const Fd file = directory_->open("control_lock", O_PATH);
    const auto lock = file ? status_of("", AT_EMPTY_PATH, file.get()) : std::nullopt;
    if (!lock || lock->st_nlink != 1) return false;
    const std::vector<std::string> open = list_directory(proc + "/fd");
    return std::any_of(open.begin(), open.end(), [&](const std::string& fd) {
      return is_file(fmt::format("{}/fd/{}", proc, fd), *lock);
    });
  }

  const Site& site_;
  const std::optional<Directory>& directory_;
};

// Driver 535 writes no pid file, but it has this.
std::optional<Process> holder_of_lock(const Directory& directory) {
  const Fd file = directory.open("control_lock", O_RDONLY);
  struct flock lock {};
  lock.l_type = F_WRLCK;
  if (!file || fcntl(file.get(), F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) {
    return std::nullopt;
  }
  return Process::find(lock.l_pid);
}

std::optional<Process> named_by_pid_file(const Directory& directory) {
  const Fd file = directory.open(kPidFile, O_RDONLY);
  std::array<char, 32> text{};
  if (!file || read(file.get(), text.data(), text.size() - 1) <= 0) return std::nullopt;
  const auto pid = parse_integer<pid_t>(trim(text.data()));
  return pid ? Process::find(*pid) : std::nullopt;
}

}  // namespace

bool runs_mps(const Process& process) {
  return read_file(fmt::format("/proc/{}/comm", process.pid)) == "nvidia-cuda-mps\n";
}

Members find_members(const Site& site, const std::optional<Directory>& directory) {
  const Proof proof(site, directory);
  Members members;
  for (const auto& [process, parent] : all_processes()) {
    const Role role = role_of(process);
    if (role == Role::kDaemon && proof.is_daemon(process)) members.daemons.push_back(process);
    if (role == Role::kServer) members.servers.push_back(process);
  }
  std::erase_if(members.servers,
                [&](const Process& server) { return !proof.is_server(server, members.daemons); });
  return members;
}

std::optional<Process> find_daemon(const Site& site, const std::optional<Directory>& directory) {
  for (const auto find_hint : {holder_of_lock, named_by_pid_file}) {
    const auto hint = directory ? find_hint(*directory) : std::nullopt;
    if (hint && role_of(*hint) == Role::kDaemon && Proof(site, directory).is_daemon(*hint)) {
      return hint;
    }
  }
  const std::vector<Process> daemons = find_members(site, directory).daemons;
  if (daemons.empty()) return std::nullopt;
  return *std::min_element(daemons.begin(), daemons.end(), [](const Process& a, const Process& b) {
    return a.start_time < b.start_time;
  });
}

}  // namespace gpuslice::mps
