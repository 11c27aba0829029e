#include "base/process.h"

#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <ctime>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice {
namespace {

// The same on every architecture, and missing from older headers.
constexpr long kPidfdSendSignal = 424;
constexpr long kPidfdOpen = 434;

// A file under /proc/PID, provided that the PID was still this process's after it was read.
std::string read_own(const Process& process, const char* name) {
  const auto contents = read_file(fmt::format("/proc/{}/{}", process.pid, name), 4 << 20);
  return contents && process.alive() ? *contents : std::string();
}

enum StatField { kState = 0, kParent = 1, kThreads = 17, kStartTime = 19, kExitCode = 49 };

// The name comes in brackets and may hold anything, so fields are counted from the last bracket.
std::vector<std::string> stat_fields(pid_t pid) {
  const std::string stat = read_file(fmt::format("/proc/{}/stat", pid)).value_or("");
  const std::size_t name_end = stat.rfind(')');
  if (name_end == std::string::npos) return {};
  return words(std::string_view(stat).substr(name_end + 1));
}

std::optional<int> status_of_zombie(const Process& process) {
  // To one who may not trace the process the code reads as 0, and this link as forbidden.
  char target = 0;
  if (readlink(fmt::format("/proc/{}/exe", process.pid).c_str(), &target, 1) >= 0 ||
      errno != ENOENT) {
    return std::nullopt;
  }
  const std::vector<std::string> fields = stat_fields(process.pid);
  const bool is_its_zombie = fields.size() > kExitCode && fields[kState] == "Z" &&
                             parse_integer<std::uint64_t>(fields[kStartTime]) == process.start_time;
  return is_its_zombie ? parse_integer<int>(fields[kExitCode]) : std::nullopt;
}

// PIDFD_GET_INFO, which older headers lack.
std::optional<int> status_of_reaped(const Fd& handle) {
  struct Info {
    std::uint64_t mask;
    std::array<std::uint32_t, 13> identities;
    std::int32_t exit_code;
  };
  constexpr std::uint64_t kExit = 1 << 3;
  Info info{.mask = kExit};
  const bool is_known =
      ioctl(handle.get(), _IOWR(0xFF, 11, Info), &info) == 0 && (info.mask & kExit) != 0;
  return is_known ? std::optional(info.exit_code) : std::nullopt;
}

}  // namespace

int shell_status(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::optional<ProcessEntry> process_entry_of(pid_t pid) {
  const std::vector<std::string> fields = stat_fields(pid);
  if (fields.size() <= kStartTime) return std::nullopt;
  // A process whose first thread has ended shows as a zombie while its other threads run on.
  if (fields[kState] == "X" || (fields[kState] == "Z" && fields[kThreads] == "1")) {
    return std::nullopt;
  }
  return ProcessEntry{{pid, parse_integer<std::uint64_t>(fields[kStartTime]).value_or(0)},
                      parse_integer<pid_t>(fields[kParent]).value_or(0)};
}

std::optional<Process> Process::find(pid_t pid) {
  const auto entry = process_entry_of(pid);
  if (!entry) return std::nullopt;
  return entry->process;
}

Process Process::self() {
  const auto process = find(getpid());
  if (!process) throw Error(Code::kSystem, "cannot read this process in /proc", "mount /proc");
  return *process;
}

bool Process::alive() const { return find(pid) == *this; }

Fd Process::watch() const {
  Fd handle(static_cast<int>(syscall(kPidfdOpen, pid, 0)));
  return alive() ? std::move(handle) : Fd();  // Checked second: the handle has pinned the PID.
}

// In this order, since the parent may reap it at any moment.
std::optional<int> Process::exit_status(const Fd& handle) const {
  std::optional<int> status = status_of_zombie(*this);
  if (!status && handle) status = status_of_reaped(handle);
  return status ? std::optional(shell_status(*status)) : std::nullopt;
}

bool Process::signal(int number) const {
  if (const Fd handle = watch()) {
    return syscall(kPidfdSendSignal, handle.get(), number, nullptr, 0) == 0;
  }
  return alive() && kill(pid, number) == 0;
}

bool Process::wait_until_gone(Deadline deadline) const {
  if (const Fd handle = watch(); handle && deadline.wait_for(handle.get(), POLLIN)) return true;
  return deadline.ask_until([this] { return !alive(); });
}

Milliseconds Process::age() const {
  return Milliseconds(static_cast<std::int64_t>(ticks_since_boot() - start_time) * 1000 /
                      sysconf(_SC_CLK_TCK));
}

std::optional<uid_t> Process::uid() const {
  for (const std::string& line : split(read_own(*this, "status"), '\n')) {
    if (line.starts_with("Uid:")) return parse_integer<uid_t>(words(line).at(1));
  }
  return std::nullopt;
}

bool Process::survives(int signal) const {
  for (const std::string& line : split(read_own(*this, "status"), '\n')) {
    if (!line.starts_with("SigCgt:") && !line.starts_with("SigIgn:") &&
        !line.starts_with("SigBlk:")) {
      continue;
    }
    if ((std::stoull(words(line).at(1), nullptr, 16) >> (signal - 1) & 1) != 0) return true;
  }
  return false;
}

Environment Process::environment() const { return Environment::parse(read_own(*this, "environ")); }

std::vector<std::string> Process::command() const {
  std::vector<std::string> arguments = split(read_own(*this, "cmdline"), '\0');
  if (arguments.back().empty()) arguments.pop_back();
  return arguments;
}

std::vector<pid_t> all_pids() {
  std::vector<pid_t> pids;
  for (const std::string& name : list_directory("/proc")) {
    if (const auto pid = parse_integer<pid_t>(name)) pids.push_back(*pid);
  }
  return pids;
}

std::vector<ProcessEntry> all_processes() {
  std::vector<ProcessEntry> table;
  for (const pid_t pid : all_pids()) {
    if (const auto entry = process_entry_of(pid)) table.push_back(*entry);
  }
  return table;
}

std::optional<Process> parent_of(const Process& process) {
  const auto entry = process_entry_of(process.pid);
  if (!entry || entry->process != process) return std::nullopt;
  return Process::find(entry->parent);
}

std::vector<Process> descendants(const Process& root, const std::vector<ProcessEntry>& table) {
  const auto is_root = [&](const ProcessEntry& entry) { return entry.process == root; };
  if (std::none_of(table.begin(), table.end(), is_root)) return {};
  std::vector<Process> family{root};
  for (std::size_t i = 0; i < family.size() && family.size() <= table.size(); ++i) {
    for (const auto& [process, parent] : table) {
      if (parent == family[i].pid && process.start_time >= family[i].start_time) {
        family.push_back(process);
      }
    }
  }
  family.erase(family.begin());
  return family;
}

std::uint64_t ticks_since_boot() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  const long rate = sysconf(_SC_CLK_TCK);
  return now.tv_sec * rate + now.tv_nsec * rate / 1'000'000'000;
}

const std::string& boot_id() {
  static const std::string id(trim(read_file("/proc/sys/kernel/random/boot_id").value_or("")));
  return id;
}

bool in_host_pid_namespace() {
  constexpr ino_t kInitialPidNamespace = 0xEFFFFFFC;  // PROC_PID_INIT_INO, fixed since Linux 3.8
  struct stat status {};
  return stat("/proc/self/ns/pid", &status) == 0 && status.st_ino == kInitialPidNamespace;
}

}  // namespace gpuslice
