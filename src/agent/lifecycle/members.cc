#include "agent/lifecycle/members.h"

#include <fmt/core.h>

#include <memory>
#include <mutex>
#include <ranges>

#include "ledger/terms.h"

namespace gpuslice {
namespace {

// On a machine that never stops starting short-lived processes, no listing may be conclusive.
constexpr Milliseconds kLongestSearch = 2s;

bool is_older_than_its_job(const Process& process, const Slice& slice) {
  return slice.leader && process.start_time < slice.leader->start_time;
}

bool is_in_its_container(const Process& process, const Slice& slice) {
  return slice.is_a_containers && is_mount_of(slice, mounted_slice_of(process));
}

// Every process, read once for all the stops that ask at about the same time. If each read /proc
// for itself, stopping a batch would cost the square of its size.
class Census {
 public:
  // One that began after the call.
  static std::shared_ptr<Census> take() {
    static std::mutex mutex;
    static std::shared_ptr<Census> latest;
    const Clock::time_point asked = Clock::now();
    const std::lock_guard lock(mutex);
    if (!latest || latest->began_ <= asked) latest = std::make_shared<Census>();
    return latest;
  }

  const std::vector<ProcessEntry>& table() const { return table_; }

  bool is_marked(std::size_t row, const Slice& slice) {
    const Process& process = table_[row].process;
    if (is_older_than_its_job(process, slice)) return false;
    if (is_in_its_container(process, slice)) return true;
    const std::string& found = mark(row);
    return !found.empty() && is_marked_as_in(slice, found, process.uid());
  }

 private:
  struct Mark {
    std::mutex mutex;
    std::optional<std::string> text;
  };

  // Only when needed: the read waits for a lock that a process stuck in the driver can hold.
  const std::string& mark(std::size_t row) {
    Mark& mark = marks_[row];
    const std::lock_guard lock(mark.mutex);
    if (!mark.text) mark.text = mark_in(table_[row].process.environment());
    return *mark.text;
  }

  const Clock::time_point began_ = Clock::now();
  const std::vector<ProcessEntry> table_ = all_processes();
  std::vector<Mark> marks_ = std::vector<Mark>(table_.size());
};

enum class Finding { kMember, kOther, kGone, kInExec };

Finding examine(const ProcessEntry& entry, const Slice& slice) {
  constexpr pid_t kParentOfKernelThreads = 2;
  const Process& process = entry.process;
  if (is_older_than_its_job(process, slice) || process.pid == getpid()) return Finding::kOther;
  if (is_in_its_container(process, slice)) return Finding::kMember;
  // In the middle of exec a process shows neither, and it gets its command back first.
  const bool has_command = !process.command().empty();
  const std::string mark = mark_in(process.environment());
  const std::optional<uid_t> uid = process.uid();
  if (!uid) return Finding::kGone;
  if (is_marked_as_in(slice, mark, uid)) return Finding::kMember;
  const bool may_be_in_exec = uid == slice.uid && mark.empty() &&
                              (!has_command || process.command().empty()) &&
                              entry.parent != kParentOfKernelThreads;
  return may_be_in_exec ? Finding::kInExec : Finding::kOther;
}

// A process can start its successor and end between being listed and being read, and then neither
// is seen. So this lists again, and reads only what is new, until nothing has slipped through.
std::optional<Process> find_straggler(const Slice& slice, std::set<pid_t> settled) {
  for (const Deadline deadline(kLongestSearch); !deadline.passed();) {
    bool is_conclusive = true;
    const std::vector<pid_t> pids = all_pids();
    for (const pid_t pid : std::views::reverse(pids)) {  // newest first, as a rule
      if (settled.contains(pid)) continue;
      const std::optional<ProcessEntry> entry = process_entry_of(pid);
      const Finding finding = entry ? examine(*entry, slice) : Finding::kGone;
      if (entry && finding == Finding::kMember) return entry->process;
      if (finding != Finding::kInExec) settled.insert(pid);
      is_conclusive = is_conclusive && finding == Finding::kOther;
    }
    if (is_conclusive) break;
  }
  return std::nullopt;
}

}  // namespace

std::string mark_in(const Environment& environment) {
  return environment.get(ledger::kSliceVariable).value_or("");
}

std::optional<FileIdentity> mounted_slice_of(const Process& process) {
  const auto status = status_of(
      fmt::format("/proc/{}/root{}", process.pid, ledger::kContainerSlice), AT_SYMLINK_NOFOLLOW);
  if (!status || !process.alive()) return std::nullopt;
  return FileIdentity(status->st_dev, status->st_ino);
}

bool is_mount_of(const Slice& slice, const std::optional<FileIdentity>& mounted) {
  return slice.is_a_containers && mounted && mounted == identity_of(slice.directory);
}

// A user's job may have started a setuid program, which that user has no right to signal. And an
// agent that the job started could be its child, if the job is a reaper.
void prune_members(const Slice& slice, std::set<Process>& members) {
  std::erase_if(members, [&](const Process& process) {
    const auto uid = process.uid();
    if (!uid || process.pid == getpid()) return true;
    if (slice.uid == 0 || uid == slice.uid) return false;
    // An agent that is not root's cannot signal a container that root's engine has started.
    return !is_in_its_container(process, slice) || !process.signal(0);
  });
}

void gather_members(const Slice& slice, std::set<Process>& members) {
  const std::shared_ptr<Census> census = Census::take();
  const std::vector<ProcessEntry>& table = census->table();
  std::set<pid_t> settled;
  for (std::size_t row = 0; row < table.size(); ++row) {
    const Process& process = table[row].process;
    if (census->is_marked(row, slice)) {
      members.insert(process);
    } else if (process.age() > kLongestSearch) {  // A younger one may have been read during exec.
      settled.insert(process.pid);
    }
  }
  for (const Process& root : std::set(members)) {
    for (const Process& process : descendants(root, table)) members.insert(process);
  }
  prune_members(slice, members);
  if (!members.empty()) return;
  if (const auto straggler = find_straggler(slice, std::move(settled))) members.insert(*straggler);
}

std::vector<Process> marked_processes(const Slice& slice, bool (*wanted)(const Process&)) {
  const std::shared_ptr<Census> census = Census::take();
  std::vector<Process> marked;
  for (std::size_t row = 0; row < census->table().size(); ++row) {
    const Process& process = census->table()[row].process;
    if (wanted(process) && census->is_marked(row, slice)) marked.push_back(process);
  }
  return marked;
}

}  // namespace gpuslice
