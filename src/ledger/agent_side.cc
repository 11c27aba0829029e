#include "ledger/agent_side.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cerrno>
#include <climits>

#include "ledger/layout.h"
#include "ledger/locks.h"

namespace gpuslice::ledger {
namespace {

using SlotSet = std::bitset<kMaxProcesses>;

template <typename T>
bool read_at(int fd, std::size_t offset, T& value) {
  return pread(fd, &value, sizeof value, static_cast<off_t>(offset)) == sizeof value;
}

template <typename T>
int write_at(int fd, std::size_t offset, const T& value) {
  const ssize_t written = pwrite(fd, &value, sizeof value, static_cast<off_t>(offset));
  if (written < 0) return errno;
  return written == sizeof value ? 0 : ENOSPC;
}

// The terms in force, or null if the head is damaged.
const Terms* terms_of(const Head& head) {
  const std::uint32_t generation = head.generation;
  const SealedTerms& sealed = head.terms[generation % 2];
  return head.format == Format::kSlice && is_intact(sealed, generation) ? &sealed.terms : nullptr;
}

bool has_whole_size(int fd) {
  struct stat status {};
  return fstat(fd, &status) == 0 && status.st_size == sizeof(Layout);
}

// The kernel names one lock at a time, in no order, so each answer splits the range in two.
void find_locked_slots(int fd, std::size_t begin, std::size_t end, SlotSet& locked) {
  while (begin < end) {
    const auto lock = find_lock(fd, slot_bytes(begin, end));
    if (!lock) return;
    const std::size_t slot = std::clamp<std::size_t>(lock->l_start / 2, begin, end - 1);
    locked[slot] = true;
    find_locked_slots(fd, begin, slot, locked);
    begin = slot + 1;
  }
}

// Returns false if the slot is damaged.
bool read_slot(int fd, std::size_t index, ProcessUsage& process) {
  Slot slot;
  if (!read_at(fd, slot_offset(index), slot)) return false;
  if (!is_tenanted(slot.tenancy)) return true;  // It has the locks, and is still moving in.
  process.nvml_pid = slot.nvml_pid;
  process.context_mask = slot.context_mask;
  process.answer = slot.presence.answer;
  process.hindrance = slot.presence.hindrance;
  process.idle_ms = slot.presence.idle_ms;
  process.is_calling = slot.presence.is_calling != 0;
  for (std::size_t gpu = 0; gpu < kMaxGpus; ++gpu) {
    const std::uint64_t bytes =
        (slot.held[gpu] & ~kUndecided) + (std::uint64_t{slot.expected_mib[gpu]} << 20);
    if (bytes > kMaxBytes) return false;
    process.memory[gpu] = bytes;
  }
  return true;
}

}  // namespace

int create(int fd, const Terms& terms) {
  if (!is_well_formed(terms)) return EINVAL;
  if (ftruncate(fd, sizeof(Layout)) != 0) return errno;
  const Head head{.format = Format::kSlice, .terms = {seal(terms, 0)}};
  return write_at(fd, 0, head);
}

int update(int fd, const Terms& terms) {
  if (!is_well_formed(terms)) return EINVAL;
  Head head;
  if (!read_at(fd, 0, head)) return EIO;
  const Terms* old = terms_of(head);
  if (old != nullptr &&
      !std::ranges::equal(old->gpus, terms.gpus, {}, &GpuTerms::uuid, &GpuTerms::uuid)) {
    return EINVAL;
  }
  const std::uint32_t generation = head.generation + 1;
  const std::size_t spare = offsetof(Head, terms) + generation % 2 * sizeof(SealedTerms);
  // Jobs read these through a mapping, and so take none of the locks that order two writes. On a
  // weakly ordered processor the spare copy must change after the last generation, and before this.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (const int error = write_at(fd, spare, seal(terms, generation))) return error;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return write_at(fd, offsetof(Head, generation), generation);
}

int give(int fd, Order order) {
  if (const int error = write_at(fd, offsetof(Head, order), order.word)) return error;
  // Only the kernel looks through this mapping. If there is none, the processes find the order at
  // their next tick.
  void* head = mmap(nullptr, sizeof(Head), PROT_READ, MAP_SHARED, fd, 0);
  if (head == MAP_FAILED) return 0;
  syscall(SYS_futex, static_cast<char*>(head) + offsetof(Head, order), FUTEX_WAKE, INT_MAX);
  munmap(head, sizeof(Head));
  return 0;
}

Usage read(int fd, std::span<ProcessUsage, kMaxProcesses> processes) {
  Usage usage{};
  Head head;
  usage.intact = has_whole_size(fd) && read_at(fd, 0, head) && terms_of(head) != nullptr;
  if (usage.intact) {
    usage.order = {head.order};
    usage.mps_failures = head.mps_failures;
    usage.last_mps_failure = head.last_mps_failure;
    std::ranges::transform(head.gpus, usage.gpus.begin(), [](const GpuRecord& gpu) {
      return GpuUsage{0,
                      std::min(gpu.peak_memory.load(), kMaxBytes),
                      gpu.refusals,
                      gpu.busy_ns,
                      gpu.held.total_ns,
                      gpu.turnover,
                      std::min(gpu.refused_memory.load(), kMaxBytes),
                      std::min(gpu.needed_memory.load(), kMaxBytes)};
    });
  }

  SlotSet locked;
  find_locked_slots(fd, 0, kMaxProcesses, locked);
  const std::size_t count = locked.count();
  for (std::size_t slot = 0; usage.process_count < count; ++slot) {
    if (!locked[slot]) continue;
    const auto name = find_lock(fd, name_byte(slot));
    ProcessUsage& process = processes[usage.process_count++];
    process = {.pid = name ? std::max(name->l_pid, 0) : 0};
    usage.intact = usage.intact && read_slot(fd, slot, process);
    for (std::size_t gpu = 0; gpu < kMaxGpus; ++gpu) usage.gpus[gpu].memory += process.memory[gpu];
  }
  return usage;
}

bool close_if_unused(int fd) {
  // A process takes its slot's locks and then looks at `closed`, so one of us sees the other.
  constexpr ByteRange kEverything = slot_bytes(0, kClosingSlot + 1);
  if (!set_lock(fd, F_SETLK, F_WRLCK, kEverything)) return false;
  // This fails only if the file has lost its head, and then nobody can attach to it anyway.
  write_at(fd, offsetof(Head, closed), std::uint32_t{1});
  set_lock(fd, F_SETLK, F_UNLCK, kEverything);
  return true;
}

}  // namespace gpuslice::ledger
