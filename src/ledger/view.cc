#include "ledger/view.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <new>
#include <utility>

#include "ledger/locks.h"
#include "ledger/pulse.h"

namespace gpuslice::ledger {
namespace {

constexpr int kOpenFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NOCTTY;

// glibc has exported fstat only since 2.33.
bool stat_file(int fd, struct stat& status) { return syscall(SYS_fstat, fd, &status) == 0; }

void close_quietly(int fd) {
  const int error = errno;
  if (fd >= 0) close(fd);
  errno = error;
}

// In a program that has closed stdout or stderr, the ledger must not take their place.
int above_stdio(int fd) {
  if (fd < 0 || fd > STDERR_FILENO) return fd;
  const int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close_quietly(fd);
  return moved;
}

int open_existing(const char* path) { return above_stdio(open(path, kOpenFlags)); }

int open_or_create(const char* path) {
  const int fd = open(path, kOpenFlags | O_CREAT | O_EXCL, 0666);
  if (fd < 0) return errno == EEXIST ? open_existing(path) : fd;
  fchmod(fd, 0666);
  return above_stdio(fd);
}

// On a full file system, touching a hole through the mapping would raise SIGBUS.
bool fill_hole(int fd, std::size_t offset, std::size_t size) {
  return fallocate(fd, 0, static_cast<off_t>(offset), static_cast<off_t>(size)) == 0 ||
         errno != ENOSPC;
}

}  // namespace

Status View::open(const char* path, Format format) {
  const int fd = format == Format::kStandalone ? open_or_create(path) : open_existing(path);
  if (fd < 0) return Status::kSystemError;
  format_ = format;
  std::memcpy(path_.data(), path, std::strlen(path) + 1);  // open() has checked its length.
  const Status status = map(fd);
  if (status != Status::kOk) close_quietly(fd);
  return status;
}

Status View::map(int fd) {
  struct stat file {};
  if (!stat_file(fd, file)) return Status::kSystemError;
  if (!S_ISREG(file.st_mode)) return Status::kDamaged;
  const bool standalone = format_ == Format::kStandalone;
  if (standalone && file.st_size == 0) {
    if (ftruncate(fd, sizeof(Layout)) != 0) return Status::kSystemError;
    file.st_size = sizeof(Layout);
  }

  std::uint64_t found = 0;
  if (pread(fd, &found, sizeof found, 0) < 0) return Status::kSystemError;
  const std::uint64_t difference = found ^ static_cast<std::uint64_t>(format_);
  if (difference != 0 && difference << 16 == 0) return Status::kOtherVersion;
  if (file.st_size != sizeof(Layout)) return Status::kDamaged;
  if (difference != 0 && (!standalone || found != 0)) return Status::kDamaged;
  if (found == 0 && !fill_hole(fd, 0, sizeof(Head))) return Status::kSystemError;

  void* memory = mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) return Status::kSystemError;
  fd_ = fd;
  device_ = file.st_dev;
  inode_ = file.st_ino;
  layout_ = static_cast<Layout*>(memory);
  if (found == 0) head().format = format_;
  return Status::kOk;
}

// The program may have closed our descriptor, and another file may have its number now. Asking that
// file about locks would make everybody look dead. Returns -1 if the ledger is out of reach.
int View::descriptor() {
  const auto is_ours = [&](int fd) {
    struct stat file {};
    return stat_file(fd, file) && file.st_dev == device_ && file.st_ino == inode_;
  };
  int fd = fd_;
  if (is_ours(fd)) return fd;
  fd = open_existing(path());
  if (!is_ours(fd)) {
    close_quietly(fd);
    return -1;
  }
  if (has_slot()) set_lock(fd, F_SETLK, F_WRLCK, name_byte(slot_));
  return fd_ = fd;
}

std::size_t View::slots_used() const {
  return std::min<std::size_t>(head().slots_used, kMaxProcesses);
}

bool View::has_members() {
  return find_lock(descriptor(), slot_bytes(0, kMaxProcesses)).has_value();
}

Status View::join() {
  // A file that has outlived a reboot is full of pulses that the kernel never got to stop.
  if (!has_members()) tally_others(0, Scrutiny::kLocks);

  // Trying a lock costs as much as there are locks, so try the slots that look empty first.
  int anchor_fd = -1;
  Status status = Status::kFull;
  for (std::size_t attempt = 0; attempt < 2 * kMaxProcesses && status == Status::kFull; ++attempt) {
    const std::size_t slot = attempt % kMaxProcesses;
    if (is_vacant(slot, attempt < kMaxProcesses ? Scrutiny::kPulse : Scrutiny::kLocks)) {
      status = lock_slot(slot, anchor_fd);
    }
  }
  close_quietly(anchor_fd);

  if (status == Status::kOk) status = move_in();
  if (status == Status::kFull &&
      (find_lock(descriptor(), slot_bytes(kClosingSlot)) || head().closed != 0)) {
    status = Status::kClosed;
  }
  if (status != Status::kOk) leave();
  return status;
}

// A dead tenant must be out before its locks are taken, or it would seem alive again for as long as
// this process was stopped between the two.
bool View::is_vacant(std::size_t slot, Scrutiny scrutiny) {
  if (slot >= slots_used()) return true;
  const std::uint32_t tenancy = layout_->slots[slot].tenancy;
  if (!is_tenanted(tenancy)) return true;
  if (scrutiny == Scrutiny::kPulse && has_pulse(layout_->slots[slot].pulse)) return false;
  return evict_if_dead(slot, tenancy);
}

// `anchor_fd` is a description of the file that nothing else shares, kept between attempts.
Status View::lock_slot(std::size_t slot, int& anchor_fd) {
  if (anchor_fd < 0) anchor_fd = open_existing(path());
  if (anchor_fd < 0) return Status::kSystemError;
  if (set_lock(anchor_fd, F_OFD_SETLK, F_WRLCK, anchor_byte(slot))) {
    anchor_ = mmap(nullptr, 1, PROT_NONE, MAP_SHARED, anchor_fd, 0);
    if (anchor_ == MAP_FAILED) {
      anchor_ = nullptr;
      return Status::kSystemError;
    }
    madvise(anchor_, 1, MADV_DONTFORK);
  } else if (errno == EAGAIN || errno == EACCES) {
    return Status::kFull;
  }
  close(std::exchange(anchor_fd, -1));  // Before the POSIX lock is taken, since this would drop it.

  if (!set_lock(descriptor(), F_SETLK, F_WRLCK, name_byte(slot))) {
    const bool taken = errno == EAGAIN || errno == EACCES;
    leave();
    return taken ? Status::kFull : Status::kSystemError;
  }
  slot_ = slot;
  return Status::kOk;
}

Status View::move_in() {
  if (head().closed != 0) return Status::kClosed;
  if (!fill_hole(fd_, slot_offset(slot_), sizeof(Slot))) return Status::kSystemError;
  std::uint32_t used = head().slots_used;
  while (used <= slot_ && !head().slots_used.compare_exchange_weak(used, slot_ + 1)) {
  }
  Slot& mine = slot();
  mine.pulse = 0;
  mine.nvml_pid = 0;
  mine.context_mask = 0;
  std::ranges::fill(mine.held, 0);
  std::ranges::fill(mine.expected_mib, 0);
  new (&mine.presence) Presence{};
  tenancy_ = (mine.tenancy | 1) + 2;
  mine.tenancy = tenancy_;
  return Status::kOk;
}

void View::leave() {
  const int error = errno;
  if (has_slot()) set_lock(descriptor(), F_SETLK, F_UNLCK, name_byte(slot_));
  if (anchor_ != nullptr) munmap(std::exchange(anchor_, nullptr), 1);
  slot_ = kNoSlot;
  errno = error;
}

void View::settle() { start_pulse(slot().pulse); }

std::optional<std::uint32_t> View::read_terms(Terms& terms) const {
  for (;;) {
    const std::uint32_t generation = head().generation;
    const SealedTerms sealed = head().terms[generation % 2];
    if (head().format == Format::kSlice && is_intact(sealed, generation)) {
      terms = sealed.terms;
      return generation;
    }
    // The agent overwrites this copy only after moving on to the other.
    std::atomic_thread_fence(std::memory_order_acquire);
    if (head().generation == generation) return std::nullopt;
  }
}

std::optional<std::size_t> View::record_for(const char* uuid) {
  const std::uint64_t key = key_of(uuid);
  for (std::size_t gpu = 0; gpu < kMaxGpus; ++gpu) {
    std::uint64_t found = 0;
    if (head().gpus[gpu].key.compare_exchange_strong(found, key) || found == key) return gpu;
  }
  return std::nullopt;
}

std::optional<std::size_t> View::find_record(const char* uuid) const {
  const auto& gpus = head().gpus;
  const auto* found =
      std::ranges::find(gpus, key_of(uuid), [](const GpuRecord& gpu) { return gpu.key.load(); });
  return found != gpus.end() ? std::optional(found - gpus.begin()) : std::nullopt;
}

bool View::evict_if_dead(std::size_t slot, std::uint32_t tenancy) {
  const int error = errno;
  const bool dead = !find_lock(descriptor(), slot_bytes(slot));
  errno = error;
  // If this fails, the slot has a new tenant, who arrived after the caller began to count.
  if (dead) layout_->slots[slot].tenancy.compare_exchange_strong(tenancy, tenancy + 1);
  return dead;
}

Tally View::tally_others(std::size_t gpu, Scrutiny scrutiny) {
  Tally tally{.damaged = head().format != format_};
  const std::size_t mine = slot_;
  const std::size_t end = slots_used();
  if (mine != kNoSlot) tally.damaged |= mine >= end || slot().tenancy != tenancy_;
  for (std::size_t index = 0; index < end; ++index) {
    const Slot& other = layout_->slots[index];
    const std::uint32_t tenancy = other.tenancy;
    if (index == mine || !is_tenanted(tenancy)) continue;
    const std::uint64_t held = other.held[gpu];
    const std::uint64_t bytes = held & ~kUndecided;
    const bool suspect =
        scrutiny == Scrutiny::kLocks || !has_pulse(other.pulse) || bytes > kMaxBytes;
    if (suspect && evict_if_dead(index, tenancy)) continue;
    tally.bytes += std::min(bytes, kMaxBytes);
    tally.undecided |= held != bytes;
    tally.damaged |= bytes > kMaxBytes;
  }
  return tally;
}

std::size_t View::list_members(std::size_t gpu, std::span<Member, kMaxProcesses> members) {
  const int error = errno;
  const int fd = descriptor();
  std::size_t count = 0;
  for (std::size_t index = 0, end = slots_used(); index < end; ++index) {
    const Slot& any = layout_->slots[index];
    const std::uint32_t tenancy = any.tenancy;
    if (!is_tenanted(tenancy) || (any.context_mask >> gpu & 1) == 0) continue;
    pid_t pid = getpid();
    if (index != slot_) {
      const auto name = find_lock(fd, name_byte(index));
      if (!name && evict_if_dead(index, tenancy)) continue;
      pid = name ? std::max(name->l_pid, 0) : 0;
    }
    members[count++] = {static_cast<std::uint32_t>(pid), any.nvml_pid,
                        std::min(any.held[gpu] & ~kUndecided, kMaxBytes)};
  }
  errno = error;
  return count;
}

bool View::are_all_identified() const {
  return std::none_of(layout_->slots.begin(), layout_->slots.begin() + slots_used(),
                      [](const Slot& any) {
                        return has_pulse(any.pulse) && any.context_mask != 0 && any.nvml_pid == 0;
                      });
}

std::size_t View::count_users_of(std::size_t gpu) const {
  return std::count_if(
      layout_->slots.begin(), layout_->slots.begin() + slots_used(), [&](const Slot& any) {
        return (&any == &slot() || has_pulse(any.pulse)) && (any.context_mask >> gpu & 1) != 0;
      });
}

bool View::is_claimed(std::uint32_t nvml_pid) const {
  return std::any_of(
      layout_->slots.begin(), layout_->slots.begin() + slots_used(), [&](const Slot& other) {
        return &other != &slot() && has_pulse(other.pulse) && other.nvml_pid == nvml_pid;
      });
}

}  // namespace gpuslice::ledger
