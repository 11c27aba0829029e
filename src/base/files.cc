#include "base/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <climits>
#include <memory>

#include "base/error.h"

namespace gpuslice {
namespace {

// Nothing, with errno set, unless the whole directory could be read.
std::optional<std::vector<std::string>> names_in(int parent, const char* path) {
  Fd directory(openat(parent, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(directory ? fdopendir(directory.get()) : nullptr,
                                                   closedir);
  if (!stream) return std::nullopt;
  directory.release();
  for (std::vector<std::string> names;;) {
    errno = 0;
    const dirent* entry = readdir(stream.get());
    if (entry == nullptr) return errno == 0 ? std::optional(std::move(names)) : std::nullopt;
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
}

std::nullopt_t nothing_unless_shortage(std::string_view action, const std::string& path) {
  throw_if_shortage(action, path);
  return std::nullopt;
}

// By descriptor, since the tree's owner may swap a directory for a link at any moment.
void remove_at(int parent, const std::string& name, int depth_left) {
  if (unlinkat(parent, name.c_str(), 0) == 0 || depth_left == 0) return;
  const Fd directory(openat(parent, name.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!directory) return;
  for (const std::string& child :
       names_in(directory.get(), ".").value_or(std::vector<std::string>())) {
    remove_at(directory.get(), child, depth_left - 1);
  }
  unlinkat(parent, name.c_str(), AT_REMOVEDIR);
}

}  // namespace

Fd open_file(const std::string& path, int flags, mode_t mode) {
  Fd file(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!file) throw_errno("open", path);
  return file;
}

std::optional<std::string> read_file(const std::string& path, std::size_t limit) {
  const Fd file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  if (!file) return nothing_unless_shortage("open", path);
  std::string contents;
  std::array<char, 16384> buffer;
  while (contents.size() < limit) {
    const ssize_t count =
        read(file.get(), buffer.data(), std::min(buffer.size(), limit - contents.size()));
    if (count == 0) break;
    if (count > 0) contents.append(buffer.data(), count);
    if (count < 0 && errno != EINTR) return nothing_unless_shortage("read", path);
  }
  return contents;
}

void write_all(int fd, std::string_view data, std::string_view name) {
  while (!data.empty()) {
    const ssize_t count = write(fd, data.data(), data.size());
    if (count >= 0) data.remove_prefix(count);
    if (count < 0 && errno != EINTR) throw_errno("write to", name);
  }
}

void replace_file(const std::string& path, std::string_view contents, mode_t mode) {
  const std::string draft = path + ".new";
  const Fd file = open_file(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, mode);
  try {
    write_all(file.get(), contents, draft);
    if (fchmod(file.get(), mode) != 0 || rename(draft.c_str(), path.c_str()) != 0) {
      throw_errno("replace", path);
    }
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
}

void make_directory(const std::string& path, mode_t mode) {
  int result = mkdir(path.c_str(), mode);
  if (result != 0 && errno == ENOENT && parent_path(path) != path) {
    make_directory(parent_path(path), 0755);
    result = mkdir(path.c_str(), mode);
  }
  if (result != 0 && errno == EEXIST) return;
  if (result != 0 || chmod(path.c_str(), mode) != 0) throw_errno("create the directory", path);
}

std::vector<std::string> list_directory(const std::string& path) {
  auto names = names_in(AT_FDCWD, path.c_str());
  if (!names) nothing_unless_shortage("list", path);
  return std::move(names).value_or(std::vector<std::string>());
}

std::optional<FileStatus> status_of(const std::string& path, int flags, int directory) {
  FileStatus status{};
  if (fstatat(directory, path.c_str(), &status, flags) == 0) return status;
  return nothing_unless_shortage("look for", path);
}

std::optional<FileIdentity> identity_of(const std::string& path) {
  const std::optional<FileStatus> status = status_of(path);
  return status ? std::optional(FileIdentity(status->st_dev, status->st_ino)) : std::nullopt;
}

FileIdentity identity_of(const Fd& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) throw_errno("identify", "an open file");
  return {status.st_dev, status.st_ino};
}

void remove_tree(const std::string& path) noexcept { remove_at(AT_FDCWD, path, 32); }

std::string absolute_path(const std::string& path) {
  std::string whole = path;
  if (!path.starts_with('/')) {
    std::array<char, PATH_MAX> directory;
    if (getcwd(directory.data(), directory.size()) == nullptr) throw_errno("resolve", path);
    whole = fmt::format("{}/{}", directory.data(), path);
  }
  while (whole.size() > 1 && whole.back() == '/') whole.pop_back();
  return whole;
}

std::string parent_path(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  if (slash == std::string::npos) return ".";
  return slash == 0 ? "/" : path.substr(0, slash);
}

std::string base_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

}  // namespace gpuslice
