#include "agent/observe/unlisted.h"

#include "agent/lifecycle/members.h"
#include "entry/library.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kProcTimeout = 250ms;

// These reads wait for a lock that a process stuck in the driver can hold.
struct Particulars {
  Environment environment;
  std::optional<uid_t> uid;
  std::vector<std::string> command;
  std::vector<Process> ancestry;  // itself first
  std::optional<FileIdentity> mounted_slice;
  bool has_lost_the_library = false;

  void read(const Process& process) {
    // A dying process loses its environment and its command together, so the order matters.
    environment = process.environment();
    mounted_slice = mounted_slice_of(process);
    has_lost_the_library = has_lost_quota_library(process, environment);
    uid = process.uid();
    command = process.command();
    constexpr std::size_t kMostGenerations = 256;
    for (std::optional<Process> ancestor = process; ancestor && ancestry.size() < kMostGenerations;
         ancestor = parent_of(*ancestor)) {
      ancestry.push_back(*ancestor);
    }
  }
};

std::optional<SliceId> slice_of(const Particulars& process, RunningSlices& slices) {
  for (const RunningSlice& running : slices) {
    if (is_marked_as_in(running.slice(), mark_in(process.environment), process.uid) ||
        is_mount_of(running.slice(), process.mounted_slice)) {
      return running.slice().id;
    }
  }
  for (const Process& ancestor : process.ancestry) {
    if (const RunningSlice* running = slices.led_by(ancestor)) return running->slice().id;
  }
  return std::nullopt;
}

}  // namespace

UnlistedProcesses::UnlistedProcesses(Loop& loop, Awaited& awaited, RunningSlices& slices,
                                     UserNames& names, Callback on_exit)
    : loop_(loop),
      awaited_(awaited),
      slices_(slices),
      names_(names),
      on_exit_(std::move(on_exit)) {}

void UnlistedProcesses::keep_only(const std::vector<pid_t>& pids, bool may_add) {
  std::erase_if(entries_, [&](const auto& entry) {
    return std::ranges::count(pids, entry.first) == 0 || !entry.second.found.process.alive();
  });
  if (!may_add || pids.empty() || !in_host_pid_namespace()) return;
  for (const pid_t pid : pids) {
    if (entries_.contains(pid)) continue;
    if (const auto process = Process::find(pid)) identify(*process);
  }
}

void UnlistedProcesses::identify(const Process& process) {
  const auto particulars = std::make_shared<Particulars>();
  const auto take_in = [this, process, particulars](const Failure& failure) {
    const auto entry = entries_.find(process.pid);
    if (entry == entries_.end() || entry->second.found.process != process) return;
    if (failure) return void(entries_.erase(entry));  // The next round tries again.
    if (!particulars->uid || particulars->command.empty()) return;
    UnlistedProcess& found = entry->second.found;
    found.uid = *particulars->uid;
    found.command = summarize_command(particulars->command);
    found.slice = slice_of(*particulars, slices_);
    found.has_lost_the_library = particulars->has_lost_the_library;
    names_.look_up(found.uid);
  };
  Entry& entry = entries_[process.pid];
  entry.found = {process, loop_.now()};
  loop_.in_background([process, particulars] { particulars->read(process); },
                      [take_in, arrive = awaited_.expect(kProcTimeout)](const Failure& failure) {
                        take_in(failure);
                        arrive();
                      });
  entry.exit.emplace(loop_, process, on_exit_);
}

const UnlistedProcess* UnlistedProcesses::find(pid_t pid) const {
  const auto entry = entries_.find(pid);
  if (entry == entries_.end() || entry->second.found.command.empty()) return nullptr;
  return &entry->second.found;
}

}  // namespace gpuslice
