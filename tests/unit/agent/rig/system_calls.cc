#include "rig/system_calls.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>

namespace gpuslice::rig {

const char* name_of(Resource resource) {
  constexpr const char* kNames[] = {"descriptors", "disk", "memory"};
  return kNames[static_cast<int>(resource)];
}

SystemCalls& system_calls() {
  thread_local SystemCalls calls;
  return calls;
}

void SystemCalls::expose(const std::function<void()>& work) {
  is_exposed_ = true;
  work();
  is_exposed_ = false;
}

bool SystemCalls::refuses(std::optional<Resource> needed) {
  if (!is_exposed_) return false;
  bool is_due = false;
  if (countdown_ && (needed || countdown_->is_fatal) && countdown_->calls-- == 0) {
    is_due = true;
    has_died_ = countdown_->is_fatal;
    countdown_.reset();
  }
  if (!is_due && !has_died_ && !(needed && needed == lacking_)) return false;
  errno = needed == Resource::kDescriptors ? EMFILE : needed == Resource::kDisk ? ENOSPC : ENOMEM;
  return true;
}

}  // namespace gpuslice::rig

using gpuslice::rig::Resource, gpuslice::rig::system_calls;

// Each of these is also named in CMakeLists.txt.
// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses)
#define WRAP(name, needed, parameters, arguments)                         \
  extern "C" decltype(name) __real_##name;                                \
  extern "C" auto __wrap_##name parameters {                              \
    return system_calls().refuses(needed) ? -1 : __real_##name arguments; \
  }

WRAP(socket, Resource::kDescriptors, (int domain, int type, int protocol), (domain, type, protocol))
WRAP(bind, Resource::kDisk, (int fd, const sockaddr* address, socklen_t size), (fd, address, size))
WRAP(mkdir, Resource::kDisk, (const char* path, mode_t mode), (path, mode))
WRAP(rename, Resource::kDisk, (const char* from, const char* to), (from, to))
WRAP(write, Resource::kDisk, (int fd, const void* data, size_t size), (fd, data, size))
WRAP(pwrite, Resource::kDisk, (int fd, const void* data, size_t size, off_t at),
     (fd, data, size, at))
WRAP(ftruncate, Resource::kDisk, (int fd, off_t size), (fd, size))
WRAP(stat, Resource::kMemory, (const char* path, struct stat* status), (path, status))
WRAP(fstatat, Resource::kMemory, (int directory, const char* path, struct stat* status, int flags),
     (directory, path, status, flags))
WRAP(pread, Resource::kMemory, (int fd, void* data, size_t size, off_t at), (fd, data, size, at))
WRAP(unlink, std::nullopt, (const char* path), (path))
WRAP(unlinkat, std::nullopt, (int directory, const char* path, int flags), (directory, path, flags))

extern "C" int __wrap_open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return system_calls().refuses(Resource::kDescriptors) ? -1 : openat(AT_FDCWD, path, flags, mode);
}

// The files stay the test's own, so that it can have jobs of several users without being root.
extern "C" int __wrap_lchown(const char*, uid_t, gid_t) {
  return system_calls().refuses(Resource::kDisk) ? -1 : 0;
}
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)
