// Reads and writes are raw system calls: glibc's are cancellation points, and a launch is not.

#include "quota/pace/page_file.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "quota/log.h"
#include "quota/source.h"

namespace gpuslice::quota::pace {
namespace {

// HAMi's device plugin mounts this one directory of the node into every container.
constexpr const char* kHamiNodeDirectory = "/tmp/vgpulock/";

constexpr int kOpenFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY;

using Path = ledger::Text<PATH_MAX>;

Path standalone_path(const char* uuid) {
  std::string_view directory = kHamiNodeDirectory;
  if (access(kHamiNodeDirectory, W_OK | X_OK) != 0) {
    directory = source.view().path();
    while (!directory.empty() && directory.back() != '/') directory.remove_suffix(1);
  }
  Path path;
  std::snprintf(path.data(), path.size(), "%.*sgpuslice-turns-%s",
                static_cast<int>(directory.size()), directory.data(), uuid);
  return path;
}

// In a sticky directory, O_CREAT may be refused for another user's file even though it exists.
int open_or_create(const char* path) {
  const int fd = open(path, kOpenFlags | O_CREAT | O_EXCL, 0600);
  if (fd < 0) return open(path, kOpenFlags);
  fchmod(fd, 0666);
  return fd;
}

std::pair<dev_t, ino_t> identity_of(int fd) {
  struct stat file {};
  syscall(SYS_fstat, fd, &file);
  return {file.st_dev, file.st_ino};
}

std::uint32_t bit_of(std::uint32_t group) { return 1U << group % 32; }

}  // namespace

bool sleep_on(const void* futex, std::uint32_t value, Nanos deadline, std::uint32_t group) {
  const timespec time{.tv_sec = deadline / kSecond, .tv_nsec = deadline % kSecond};
  return syscall(SYS_futex, futex, FUTEX_WAIT_BITSET, value, &time, nullptr, bit_of(group)) == 0 ||
         errno == ETIMEDOUT || errno == EAGAIN || errno == EINTR;
}

void wake_all(const void* futex, std::uint32_t group) {
  syscall(SYS_futex, futex, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, bit_of(group));
}

PageFile::PageFile(const ledger::Terms& terms, const char* uuid) {
  Path path;
  if (source.origin() == Origin::kSlice) {
    std::snprintf(path.data(), path.size(), "%s/%s", terms.turns_directory.data(), uuid);
    fd_ = open(path.data(), kOpenFlags);
  } else {
    path = standalone_path(uuid);
    fd_ = open_or_create(path.data());
  }
  if (fd_ < 0) {
    log(Level::kWarning,
        "cannot open %s: %s; the compute limit holds, but this job cannot take turns with others",
        path.data(), std::strerror(errno));
    return;
  }
  if (fd_ <= STDERR_FILENO) {  // The program has closed it, and may yet print to it.
    const int low = std::exchange(fd_, fcntl(fd_, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
    close(low);
  }
  identity_ = identity_of(fd_);
  const void* mapping = mmap(nullptr, sizeof(TurnPageHead), PROT_READ, MAP_SHARED, fd_, 0);
  if (mapping != MAP_FAILED) bell_ = mapping;
  static_assert(offsetof(TurnPageLayout, head.bell) == 0);
}

// The program may have closed our descriptor, and one of its own files may have the number now.
bool PageFile::is_still_open() {
  if (fd_ < 0) return false;
  if (identity_of(fd_) == identity_) return true;
  log(Level::kWarning,
      "the program closed descriptor %d; the compute limit holds, but this process can no longer "
      "take turns with others",
      std::exchange(fd_, -1));
  return false;
}

void PageFile::read(std::span<std::byte> from_start) {
  const long size =
      fd_ < 0 ? 0 : syscall(SYS_pread64, fd_, from_start.data(), from_start.size(), 0L);
  std::ranges::fill(from_start.subspan(std::max(size, 0L)), std::byte{});
}

void PageFile::write(std::size_t offset, std::span<const std::byte> bytes) {
  if (is_still_open()) syscall(SYS_pwrite64, fd_, bytes.data(), bytes.size(), offset);
}

}  // namespace gpuslice::quota::pace
