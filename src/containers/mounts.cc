#include "containers/mounts.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/statvfs.h>

#include <filesystem>

#include "base/error.h"
#include "base/files.h"

namespace gpuslice::containers {
namespace {

namespace fs = std::filesystem;

void enter_namespace(const OciContainer& container) {
  const Fd space = open_file(fmt::format("/proc/{}/ns/mnt", container.leader.pid), O_RDONLY);
  if (!container.leader.alive()) throw Error(Code::kNotFound, "the container has ended");
  if (identity_of(space) == identity_of("/proc/self/ns/mnt")) {
    throw Error(Code::kInvalid, "the container has no mount namespace of its own",
                "use a runtime that gives it one, such as runc or crun");
  }
  if (setns(space.get(), CLONE_NEWNS) != 0) throw_errno("enter", "the container's mount namespace");
}

// The image decides where its links lead. They are followed as text, so that not even one into
// /proc leads out of the container's root.
fs::path make_mount_point(const fs::path& wanted, bool is_directory) {
  constexpr int kMostLinks = 40;
  fs::path path = "/";
  std::vector<fs::path> rest(wanted.begin(), wanted.end());
  for (int links = 0; !rest.empty();) {
    const fs::path next = (path / rest.front()).lexically_normal();
    rest.erase(rest.begin());
    if (!fs::is_symlink(next)) {
      path = next;
      continue;
    }
    if (++links > kMostLinks) throw_errno("resolve", wanted.string(), ELOOP);
    const fs::path target = fs::read_symlink(next);
    rest.insert(rest.begin(), target.begin(), target.end());
  }
  if (fs::exists(path)) return path;
  make_directory(is_directory ? path : path.parent_path(), 0755);
  if (!is_directory) open_file(path, O_WRONLY | O_CREAT | O_EXCL);
  return path;
}

// In a user namespace, a remount must repeat the flags that it finds.
bool make_read_only(const char* path) {
  struct statvfs volume {};
  if (statvfs(path, &volume) != 0) return false;
  const unsigned long kept = volume.f_flag & (ST_NOSUID | ST_NODEV | ST_NOEXEC);
  static_assert(int{ST_NOSUID} == MS_NOSUID && int{ST_NODEV} == MS_NODEV &&
                int{ST_NOEXEC} == MS_NOEXEC);
  return mount(nullptr, path, nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, nullptr) == 0;
}

}  // namespace

void mount_into(const OciContainer& container, std::vector<Mount> mounts) {
  // Now, since an absolute link would later be followed in the container.
  for (Mount& one : mounts) one.host_path = "." + fs::canonical(one.host_path).string();
  enter_namespace(container);
  // From here an absolute path is the container's, and a relative one is the host's.
  // NOLINTBEGIN(clang-analyzer-unix.Chroot)
  if (chdir("/") != 0 || chroot(container.root.c_str()) != 0) throw_errno("enter", container.root);
  for (const Mount& one : mounts) {
    const fs::path point = make_mount_point(one.container_path, fs::is_directory(one.host_path));
    if (identity_of(point) == identity_of(one.host_path) && one.read_only) continue;
    if (mount(one.host_path.c_str(), point.c_str(), nullptr, MS_BIND, nullptr) != 0 ||
        (one.read_only && !make_read_only(point.c_str()))) {
      throw_errno("mount the container's", one.container_path);
    }
  }
  // NOLINTEND(clang-analyzer-unix.Chroot)
}

}  // namespace gpuslice::containers
