#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/environment.h"
#include "base/fd.h"

namespace gpuslice {

// One particular process. PIDs are reused, but a PID and a start time together are not (within one
// boot), so a Process can be stored and trusted later. Once it has ended, or is a zombie, queries
// give nothing and signals go nowhere. A shortage that keeps /proc from being read throws.
struct Process {
  pid_t pid = 0;
  std::uint64_t start_time = 0;  // in clock ticks since boot

  static std::optional<Process> find(pid_t pid);
  static Process self();

  bool alive() const;
  bool signal(int number) const;  // whether it was sent
  bool wait_until_gone(Deadline deadline) const;
  // Becomes readable when the process ends. Empty if it has, or on kernels before 5.3.
  Fd watch() const;
  // How it ended, as a shell reports that. Any kernel tells until its parent has reaped it, and
  // from Linux 6.15 on also afterwards, given the `handle` that watch() gave.
  std::optional<int> exit_status(const Fd& handle) const;

  Milliseconds age() const;
  std::optional<uid_t> uid() const;  // the real one
  bool survives(int signal) const;   // it handles, ignores or blocks it
  Environment environment() const;   // as it was at exec; empty if it may not be read
  std::vector<std::string> command() const;

  auto operator<=>(const Process&) const = default;
};

struct ProcessEntry {
  Process process;
  pid_t parent;
};

std::optional<ProcessEntry> process_entry_of(pid_t pid);
std::vector<pid_t> all_pids();  // zombies' too
// Every live process that this one can see.
std::vector<ProcessEntry> all_processes();
std::optional<Process> parent_of(const Process& process);
// The children of `root` in `table`, their children, and so on.
std::vector<Process> descendants(const Process& root, const std::vector<ProcessEntry>& table);

// From a status of wait(2): the exit code, or 128 and the signal.
int shell_status(int wait_status);

// Now, on the clock of Process::start_time.
std::uint64_t ticks_since_boot();
// Names this boot: a stored Process means nothing in another.
const std::string& boot_id();
bool in_host_pid_namespace();

}  // namespace gpuslice
