#include "quota/source.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "quota/hami.h"
#include "quota/log.h"

namespace gpuslice::quota {
namespace {

using ledger::Status;

// A file of the directory that a CDI spec mounts, for its hook to put the slice over.
constexpr const char* kInPlaceholder = "ld.so.preload";

// A container that shares the host's /run leaves its mount point there, empty. A slice's directory
// is empty only once it has been removed, and then it has no links.
bool has_mounted_slice() {
  if (access(ledger::kContainerSlice, F_OK) != 0) return false;
  const int fd = open(ledger::kContainerSlice, O_PATH | O_CLOEXEC);
  if (fd < 0) return true;
  const auto holds = [fd](const char* name) { return syscall(SYS_faccessat, fd, name, F_OK) == 0; };
  struct stat status {};
  const bool is_slice = holds(ledger::kLedgerFile) || holds(ledger::kOwnMpsDirectory) ||
                        holds(kInPlaceholder) ||
                        (syscall(SYS_fstat, fd, &status) == 0 && status.st_nlink == 0);
  close(fd);
  return is_slice;
}

// Whether the directory that holds the slices is there, and only this one is missing.
bool sees_other_slices(const char* directory) {
  std::string_view parent = directory;
  while (!parent.empty() && parent.back() != '/') parent.remove_suffix(1);
  ledger::Text<PATH_MAX> path;
  std::snprintf(path.data(), path.size(), "%.*s", static_cast<int>(parent.size()), parent.data());
  return access(path.data(), F_OK) == 0;
}

// A new slice mends only what has happened to this one, and not how the job was started.
const char* remedy_for(Status status, int error) {
  const char* directory = slice_directory();
  if (directory == nullptr) {
    return "point CUDA_DEVICE_MEMORY_SHARED_CACHE at a new file that the job can write";
  }
  const bool is_missing = status == Status::kSystemError && error == ENOENT;
  const bool is_mounted = std::strcmp(directory, ledger::kContainerSlice) == 0;
  if (is_mounted && (is_missing || status == Status::kClosed)) {
    return "give the container a gpuslice.io device, under a runtime that runs OCI hooks, or keep "
           "it in the foreground of 'gpuslice run'";
  }
  if (is_missing && !sees_other_slices(directory)) {
    return "its agent's directory is not there; a process that runs on another machine, or in a "
           "container, needs a slice there";
  }
  if (status == Status::kOtherVersion) return "use the library of the release that the agent is of";
  if (status == Status::kDamaged) return "start the job again in a new slice";
  if (status == Status::kClosed || is_missing) {
    return "start the job again in a new slice, with a command that lasts until the job is done";
  }
  switch (error) {
    case EACCES:
    case EPERM:
      return "the slice is another user's; change the user before 'gpuslice run', and not after";
    case EROFS:
      return "mount it so that it can be written";
    default:
      return "try again when that has passed";
  }
}

}  // namespace

const char* slice_directory() {
  if (has_mounted_slice()) return ledger::kContainerSlice;
  const char* directory = secure_getenv(ledger::kSliceVariable);
  return directory != nullptr && *directory != '\0' ? directory : nullptr;
}

constinit Source source;

void Source::follow_forks() {
  if (std::exchange(follows_forks_, true)) return;
  pthread_atfork([] { source.lock_.lock(); }, [] { source.lock_.unlock(); },
                 [] {
                   source.view_.forget_slot();
                   source.lock_.unlock();
                 });
}

// The flag never changes, so the first copy of the terms has it whichever is in force. Closing the
// file would drop a slot's lock, which is why this must be over before the process has one.
bool Source::is_suspendable() {
  if (has_peeked_) return is_suspendable_;
  const KeepErrno keep;
  if (const char* directory = slice_directory()) {
    const Locked locked(lock_);
    if (has_peeked_) return is_suspendable_;
    follow_forks();
    ledger::Text<PATH_MAX> path;
    std::snprintf(path.data(), path.size(), "%s/%s", directory, ledger::kLedgerFile);
    if (const int fd = ::open(path.data(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); fd >= 0) {
      ledger::Terms terms;
      is_suspendable_ =
          pread(fd, &terms, sizeof terms, offsetof(ledger::Head, terms)) == sizeof terms &&
          terms.is_suspendable();
      close(fd);
    }
    has_peeked_ = true;
    return is_suspendable_;
  }
  has_peeked_ = true;
  return false;
}

CUresult Source::open() {
  if (origin_ != Origin::kNone) return CUDA_SUCCESS;
  const KeepErrno keep;
  const char* directory = slice_directory();
  if (directory == nullptr && !hami::is_wanted()) return CUDA_SUCCESS;

  const Locked locked(lock_);
  if (origin_ != Origin::kNone) return CUDA_SUCCESS;
  follow_forks();
  ledger::Text<PATH_MAX> path;
  if (directory != nullptr) {
    std::snprintf(path.data(), path.size(), "%s/%s", directory, ledger::kLedgerFile);
  } else {
    path = hami::ledger_path();
  }
  const Status status = view_.open(
      path.data(), directory != nullptr ? ledger::Format::kSlice : ledger::Format::kStandalone);
  if (status == Status::kOk) origin_ = directory != nullptr ? Origin::kSlice : Origin::kHami;
  return explain(status, path.data());
}

CUresult Source::join() {
  const KeepErrno keep;
  const Locked locked(lock_);
  return explain(view_.join());
}

void Source::leave() {
  const Locked locked(lock_);
  view_.leave();
}

CUresult Source::read_terms(ledger::Terms& terms) {
  if (origin_ == Origin::kHami) {
    if (!hami::read_terms(terms)) return CUDA_ERROR_INVALID_VALUE;
    const KeepErrno keep;
    hami::take_jobs_limits(view_, terms);
    return CUDA_SUCCESS;
  }
  return explain(view_.read_terms(terms) ? Status::kOk : Status::kDamaged);
}

ledger::Text<PATH_MAX> Source::path_in_slice(const char* name) const {
  const int directory_size =
      static_cast<int>(std::strlen(view_.path()) - std::strlen(ledger::kLedgerFile));
  ledger::Text<PATH_MAX> path;
  std::snprintf(path.data(), path.size(), "%.*s%s", directory_size, view_.path(), name);
  return path;
}

CUresult Source::explain(Status status) const { return explain(status, view_.path()); }

CUresult Source::explain(Status status, const char* path) const {
  if (status == Status::kOk) return CUDA_SUCCESS;
  const KeepErrno keep;
  const int error = errno;
  const char* remedy = remedy_for(status, error);
  switch (status) {
    case Status::kClosed:
      log(Level::kError, "the slice of ledger %s has ended; %s", path, remedy);
      return CUDA_ERROR_DEVICE_UNAVAILABLE;
    case Status::kFull:
      log(Level::kError,
          "the job of ledger %s already has %zu CUDA processes, which is the most it can have",
          path, ledger::kMaxProcesses);
      return CUDA_ERROR_DEVICE_UNAVAILABLE;
    case Status::kOtherVersion:
      log(Level::kError, "the ledger %s is from another version of gpuslice; %s", path, remedy);
      break;
    case Status::kDamaged:
      log(Level::kError, "the ledger %s is damaged; %s", path, remedy);
      break;
    default:
      log(Level::kError, "cannot use the ledger %s: %s; %s", path, std::strerror(error), remedy);
  }
  return CUDA_ERROR_OPERATING_SYSTEM;
}

void LiveTerms::reread() {
  if (source.origin() == Origin::kHami) {
    seen_ = generation_.load();
    return;
  }
  const Locked locked(lock_);
  ledger::Terms terms;
  const std::optional<std::uint32_t> generation = source.view().read_terms(terms);
  damaged_ = !generation;
  if (!generation) return;
  if (std::memcmp(&terms, current_, sizeof terms) != 0) {
    // The old terms are never freed, since another thread may be reading them.
    auto* copy = allocate_for_ever<ledger::Terms>(1);
    if (copy == nullptr) return;
    *copy = terms;
    current_ = copy;
  }
  seen_ = *generation;
}

}  // namespace gpuslice::quota
