#include "agent/state_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <filesystem>

#include "base/files.h"
#include "base/log.h"
#include "base/socket.h"

namespace gpuslice {
namespace {

void write_marker(const AgentOptions& options) {
  const auto& file = options.config_file;
  const std::string text = file ? absolute_path(*file) : "";
  // Only if need be, so that it can restart on a full disk.
  if (read_file(options.state.system_marker()) != text) {
    replace_file(options.state.system_marker(), text);
  }
}

// Whoever started the agent opened its log there.
void reopen_log_if_removed(const StateDirectory& state) {
  struct stat status {};
  if (fstat(STDERR_FILENO, &status) != 0 || !S_ISREG(status.st_mode) || status.st_nlink > 0) return;
  dup2(open_file(state.log(), O_WRONLY | O_CREAT | O_APPEND).get(), STDERR_FILENO);
}

}  // namespace

Fd try_to_lock(const StateDirectory& state) {
  Fd directory = open_file(state.path(), O_RDONLY | O_DIRECTORY);
  return flock(directory.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(directory) : Fd();
}

StateFiles::StateFiles(const AgentOptions& options, Fd lock, Loop& loop, Callback on_knock)
    : options_(options), lock_(std::move(lock)) {
  restore();
  // Before anybody is served, or an agent that stands in after a crash would have the limits of the
  // last configuration.
  if (options_.for_all_users && !options_.on_demand) write_marker(options_);
  if (Fd door = listen_at_name(options_.state.door(geteuid()))) {
    knocks_.emplace(loop, std::move(door), [this, on_knock = std::move(on_knock)](Fd knocker) {
      const std::optional<Peer> peer = peer_of(knocker.get());
      if (options_.for_all_users || !peer || peer->uid == geteuid()) on_knock();
    });
  }
}

bool StateFiles::has_its_directory() const {
  return identity_of(options_.state.path()) == identity_of(lock_);
}

void StateFiles::prove_writable() const {
  const std::string path = options_.state.slice_records() + "/trial";
  const Failure failure = failure_of([&] { replace_file(path, "\n"); });
  unlink(path.c_str());
  if (failure) throw Error(*failure);
}

void StateFiles::lock_again() {
  const StateDirectory& state = options_.state;
  state.claim();
  Fd lock = try_to_lock(state);
  if (!lock) {  // Clients take the lock for a moment, to see whether an agent is on its way.
    throw Error(connect_to(state.socket(), Deadline(0ms)) ? Code::kExists : Code::kSystem,
                fmt::format("{} was removed, and another process holds the new one", state.path()));
  }
  lock_ = std::move(lock);
  log("the state directory was removed; putting it back");
}

void StateFiles::restore() {
  const StateDirectory& state = options_.state;
  if (!has_its_directory()) lock_again();
  if (options_.for_all_users && chmod(state.path().c_str(), 0755) != 0) {
    throw_errno("set the mode of", state.path());
  }
  // Root's jobs can change their user, and then still have to reach their files.
  const bool has_other_users = options_.for_all_users || geteuid() == 0;
  if (const auto status = status_of(state.path());
      has_other_users && status && (status->st_mode & S_IXOTH) == 0 &&
      chmod(state.path().c_str(), (status->st_mode & 07777) | S_IXGRP | S_IXOTH) != 0) {
    throw_errno("set the mode of", state.path());
  }
  make_directory(state.turns(), has_other_users ? 0755 : 0700);
  for (const std::string& path :
       {state.slice_records(), state.daemon_records(), state.slices(true)}) {
    make_directory(path, 0700);
  }
  for (const std::string& path : {state.slices(false), state.daemons()}) {
    make_directory(path, 0755);
  }
  if (options_.for_all_users && !identity_of(state.system_marker())) write_marker(options_);
  if (options_.on_demand) reopen_log_if_removed(state);
  restore_library_links();
}

// Commands make them, before they ask. Without its link a job's next process would have no limit.
void StateFiles::restore_library_links() {
  const std::string& directory = options_.state.path();
  std::error_code failure;
  for (const std::string& name : list_directory(directory)) {
    if (!name.starts_with(StateDirectory::kLibraryLinkPrefix)) continue;
    const std::string link = fmt::format("{}/{}", directory, name);
    const std::string target = std::filesystem::read_symlink(link, failure);
    if (!failure) library_links_[link] = target;
  }
  for (const auto& [link, target] : library_links_) {
    if (symlink(target.c_str(), link.c_str()) != 0 && errno != EEXIST) throw_errno("create", link);
  }
}

}  // namespace gpuslice
