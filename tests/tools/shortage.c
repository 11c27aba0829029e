// Preloaded into `gpuslice batch`. A call fails for as long as the current directory has a file
// named "short-of-CALL". Each failure adds a line to that file.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier): glibc asks for this name.
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

void* __libc_malloc(size_t size);  // NOLINT(bugprone-reserved-identifier)
pid_t __fork(void);                // NOLINT(bugprone-reserved-identifier)

static int fails(const char* file, int error) {
  if (strcmp(program_invocation_short_name, "gpuslice") != 0) return 0;
  const int before = errno;
  const long fd = syscall(SYS_openat, AT_FDCWD, file, O_WRONLY | O_APPEND);
  if (fd >= 0) {
    syscall(SYS_write, fd, "\n", 1);
    syscall(SYS_close, fd);
  }
  errno = fd >= 0 ? error : before;
  return fd >= 0;
}

void* malloc(size_t size) { return fails("short-of-malloc", ENOMEM) ? NULL : __libc_malloc(size); }

pid_t fork(void) { return fails("short-of-fork", EAGAIN) ? -1 : __fork(); }

int socket(int domain, int type, int protocol) {
  if (fails("short-of-socket", ENFILE)) return -1;
  return (int)syscall(SYS_socket, domain, type, protocol);
}

int socketpair(int domain, int type, int protocol, int ends[2]) {
  if (fails("short-of-socketpair", EMFILE)) return -1;
  return (int)syscall(SYS_socketpair, domain, type, protocol, ends);
}

ssize_t sendmsg(int fd, const struct msghdr* message, int flags) {
  return fails("short-of-sendmsg", ENOBUFS) ? -1 : syscall(SYS_sendmsg, fd, message, flags);
}

int execve(const char* path, char* const arguments[], char* const environment[]) {
  if (fails("short-of-execve", ENOMEM)) return -1;
  return (int)syscall(SYS_execve, path, arguments, environment);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = (flags & O_CREAT) != 0 ? va_arg(rest, int) : 0;
  va_end(rest);
  if (fails("short-of-open", ENFILE)) return -1;
  if ((flags & O_CREAT) != 0 && fails("short-of-disk", ENOSPC)) return -1;
  return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
