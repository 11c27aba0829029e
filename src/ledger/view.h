// A job's side of a ledger: the mapped file, and this process's slot in it.
//
// No C++ runtime is needed. Only open() and join() change errno. A truncated file raises
// SIGBUS, which is why the agent uses agent_side.h instead.
#pragma once

#include <climits>
#include <optional>
#include <span>

#include "ledger/layout.h"

namespace gpuslice::ledger {

enum class Status {
  kOk,
  kSystemError,  // see errno
  kDamaged,
  kOtherVersion,
  kClosed,
  kFull,
};

// What the live processes of a job hold on one GPU.
struct Tally {
  std::uint64_t bytes;
  bool undecided;  // some of it may be withdrawn in a moment
  bool damaged;
};

// A live process of the job that has a context on some GPU.
struct Member {
  std::uint32_t pid;       // in the caller's PID namespace; 0 if it is outside that
  std::uint32_t nvml_pid;  // what NVML calls it when it asks for itself; 0 if it cannot tell
  std::uint64_t bytes;     // its charge on that GPU
};

enum class Scrutiny {
  kPulse,  // believe a process that has a pulse: no system call unless somebody has died
  kLocks,  // ask the kernel about everybody
};

// Once open, it lasts as long as the process, and its children may go on using it. open(), join()
// and leave() must not run at the same time as each other or as fork(); the rest is thread-safe.
class View {
 public:
  // A standalone ledger is created if need be, for any user to share.
  [[nodiscard]] Status open(const char* path, Format format);

  // Takes a slot, which the process keeps until it leaves, dies or execs.
  [[nodiscard]] Status join();
  void leave();
  // Promises never to leave, which lets others see cheaply that this process lives.
  void settle();
  // For the child of a fork, which has not inherited the slot.
  void forget_slot() {
    slot_ = kNoSlot;
    anchor_ = nullptr;
  }

  // The terms in force and their generation, or nothing if they are damaged.
  std::optional<std::uint32_t> read_terms(Terms& terms) const;

  // Standalone only: the record for a GPU, claimed if it is new. Nothing if all are taken.
  std::optional<std::size_t> record_for(const char* uuid);
  std::optional<std::size_t> find_record(const char* uuid) const;

  // Leaves out this process, and ends the tenancy of any that it finds dead.
  Tally tally_others(std::size_t gpu, Scrutiny scrutiny);

  // Fills the start of `members`, with this process too, and returns how many there are.
  std::size_t list_members(std::size_t gpu, std::span<Member, kMaxProcesses> members);

  // Whether another live process of the job says that this is its PID in NVML.
  bool is_claimed(std::uint32_t nvml_pid) const;

  // Whether every live process of the job that has a context knows its PID in NVML.
  bool are_all_identified() const;

  // How many live processes of the job, this one included, have a context on a GPU.
  std::size_t count_users_of(std::size_t gpu) const;

  // Whether any process has a slot. It is for one that has none.
  bool has_members();

  bool is_open() const { return layout_ != nullptr; }
  bool has_slot() const { return slot_ != kNoSlot; }
  const char* path() const { return path_.data(); }
  Head& head() const { return layout_->head; }
  Slot& slot() const { return layout_->slots[slot_]; }

 private:
  static constexpr std::size_t kNoSlot = kMaxProcesses;

  Status map(int fd);
  int descriptor();
  std::size_t slots_used() const;
  bool is_vacant(std::size_t slot, Scrutiny scrutiny);
  Status lock_slot(std::size_t slot, int& anchor_fd);
  Status move_in();
  bool evict_if_dead(std::size_t slot, std::uint32_t tenancy);

  Layout* layout_ = nullptr;
  Format format_{};
  std::atomic<int> fd_ = 0;
  std::uint64_t device_ = 0;
  std::uint64_t inode_ = 0;
  std::atomic<std::size_t> slot_ = kNoSlot;
  std::uint32_t tenancy_ = 0;
  void* anchor_ = nullptr;
  Text<PATH_MAX> path_{};
};

}  // namespace gpuslice::ledger
