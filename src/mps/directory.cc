#include "mps/directory.h"

#include <fcntl.h>
#include <sys/file.h>

#include <array>

#include "base/error.h"
#include "base/files.h"

namespace gpuslice::mps {
namespace {

// Root will act on `path` by name, so no other user may be able to change where it leads.
void require_root_alone(const std::string& path, int links_left = 16) {
  if (path != "/") require_root_alone(parent_path(path), links_left);
  const auto found = status_of(path, AT_SYMLINK_NOFOLLOW);
  if (!found) return;
  const FileStatus& status = *found;
  const bool is_link = S_ISLNK(status.st_mode);
  const bool open_to_others =
      !is_link && (status.st_mode & (S_IWGRP | S_IWOTH)) != 0 && (status.st_mode & S_ISVTX) == 0;
  if (status.st_uid != 0 || open_to_others || links_left == 0) {
    throw Error(
        Code::kDenied,
        fmt::format("root will not run MPS for a user under {}, which others can change", path),
        "use a directory whose parents only root can write");
  }
  std::array<char, PATH_MAX> target{};
  if (is_link) {
    if (readlink(path.c_str(), target.data(), target.size() - 1) < 0) throw_errno("follow", path);
    const std::string from = target[0] == '/' ? "" : parent_path(path) + "/";
    require_root_alone(absolute_path(from + target.data()), links_left - 1);
  }
}

void require_owner(const char* role, const std::string& path, uid_t owner, uid_t user) {
  if (owner == user || owner == 0) return;
  throw Error(
      Code::kDenied,
      fmt::format("the MPS {} {} belongs to uid {}, not to uid {}", role, path, owner, user),
      "choose another directory, or act as its owner");
}

}  // namespace

std::optional<Directory> Directory::find(const char* role, const std::string& path,
                                         const std::optional<Credentials>& account) {
  const uid_t user = account ? account->uid : geteuid();
  if (account) require_root_alone(parent_path(path));
  if (const auto link = status_of(path, AT_SYMLINK_NOFOLLOW)) {
    require_owner(role, path, link->st_uid, user);
  }

  Fd fd(::open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC | (account ? O_NOFOLLOW : 0)));
  if (!fd && errno == ENOENT) return std::nullopt;
  if (!fd && errno == ENOTDIR) {
    throw Error(Code::kInvalid, fmt::format("the MPS {} {} is not a directory", role, path),
                "choose another path");
  }
  FileStatus status{};
  if (!fd || fstat(fd.get(), &status) != 0) throw_errno(fmt::format("use the MPS {}", role), path);
  require_owner(role, path, status.st_uid, user);
  return Directory(std::move(fd), status, account);
}

Directory Directory::make(const char* role, const std::string& path,
                          const std::optional<Credentials>& account, mode_t mode) {
  if (!find(role, path, account)) {
    make_directory(parent_path(path), account ? 0755 : mode);
    if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST) {
      throw_errno(fmt::format("create the MPS {}", role), path);
    }
  }
  auto made = find(role, path, account);
  if (!made) throw_errno(fmt::format("create the MPS {}", role), path, ENOENT);

  // Whatever root has in a directory is not ours to give away.
  if (account && made->status_.st_uid == 0 && list_directory(path).empty()) {
    if (fchownat(made->fd_.get(), "", account->uid, account->gid, AT_EMPTY_PATH) != 0) {
      throw_errno("hand over", path);
    }
    made->status_.st_uid = account->uid;
  }
  if (account && made->status_.st_uid != account->uid) {
    throw Error(Code::kDenied, fmt::format("the MPS {} {} is in use by root", role, path),
                "choose another directory");
  }
  // Other users must get through to a multi-user daemon, whatever the umask or the last use was.
  if ((mode & ~made->status_.st_mode & S_IXOTH) != 0 &&
      fchmodat(made->fd_.get(), ".", (made->status_.st_mode & ALLPERMS) | mode, 0) != 0) {
    throw_errno("open up", path);
  }
  return *std::move(made);
}

Fd Directory::open(const char* name, int flags) const {
  // Looked at before it is opened, since opening a device or a FIFO has effects of its own.
  const Fd handle(openat(fd_.get(), name, O_PATH | O_NOFOLLOW | O_CLOEXEC));
  if (!handle) throw_if_shortage("open", name);
  const auto file = handle ? status_of("", AT_EMPTY_PATH, handle.get()) : std::nullopt;
  if (!file || !S_ISREG(file->st_mode)) return {};
  if (account_ && file->st_uid != account_->uid) return {};  // a hard link to somebody else's
  const std::string same = fmt::format("/proc/self/fd/{}", handle.get());
  Fd opened(::open(same.c_str(), flags | O_NONBLOCK | O_CLOEXEC));
  if (!opened) throw_if_shortage("open", name);
  return opened;
}

mode_t Directory::type_of(const char* name) const {
  const auto file = status_of(name, AT_SYMLINK_NOFOLLOW, fd_.get());
  return file ? file->st_mode & S_IFMT : 0;
}

void Directory::remove(const char* name) const { unlinkat(fd_.get(), name, 0); }

bool Directory::lock(Deadline deadline) {
  // The lock is on the directory itself: there is no file to create, replace or leave behind.
  if (!lock_) lock_ = Fd(openat(fd_.get(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_) throw_if_shortage("lock", "an MPS directory");
  return deadline.ask_until(
      [this] { return flock(lock_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }, 8ms);
}

Directory::~Directory() {
  if (lock_) flock(lock_.get(), LOCK_UN);  // A child forked meanwhile shares the descriptor.
}

}  // namespace gpuslice::mps
