#include "ranks/roster.h"

#include <fcntl.h>

#include <atomic>
#include <ctime>

#include "base/files.h"
#include "base/text.h"
#include "protocol/state_directory.h"

namespace gpuslice::ranks {
namespace {

constexpr std::string_view kWaiting = "waiting";
constexpr std::string_view kInside = "inside";
constexpr std::string_view kDaemonFile = "daemon";
constexpr std::string_view kFailureFile = "failure";

constexpr Milliseconds kTimeToStop = 15s;
// Longer than any one holder needs, with room for a few hundred quick ones before it.
constexpr Milliseconds kTimeForLock = 5min;
// How far apart ranks may arrive and still share a failure.
constexpr std::uint64_t kFailureSeconds = 120;
constexpr std::time_t kSecondsToReadLogs = std::time_t{24} * 60 * 60;

// A directory for `subject`. PIDs mean nothing in another boot or namespace, so those are kept
// apart even where they share a /tmp.
std::string place_for(std::string_view kind, const std::string& subject) {
  StateDirectory state = StateDirectory::for_client();
  if (!state.allows_agent_on_demand()) state = StateDirectory::personal();
  state.claim();
  struct stat pids {};
  stat("/proc/self/ns/pid", &pids);
  const std::string key = fmt::format("{} {} {}", boot_id(), pids.st_ino, subject);
  return fmt::format("{}/{}-{:016x}", state.path(), kind, std::hash<std::string>()(key));
}

// The same however it is spelled, and whether or not it exists yet.
std::string canonical(const std::string& path) {
  std::string resolved(PATH_MAX, '\0');
  if (realpath(path.c_str(), resolved.data()) != nullptr) return resolved.c_str();
  return fmt::format("{}/{}", canonical(parent_path(path)), base_name(path));
}

void write_lines(const std::string& path, const std::vector<std::string>& lines) {
  replace_file(path, join(lines, "\n"));
}

std::vector<std::string> read_lines(const std::string& path) {
  const auto contents = read_file(path);
  return contents ? split(*contents, '\n') : std::vector<std::string>();
}

}  // namespace

Membership Membership::next() {
  static std::atomic<unsigned> taken;
  return {Process::self(), taken++};
}

std::optional<Membership> Membership::parse(const std::string& text) {
  const std::vector<std::string> fields = split(text, '.');
  if (fields.size() != 3) return std::nullopt;
  const auto pid = parse_integer<pid_t>(fields[0]);
  const auto start_time = parse_integer<std::uint64_t>(fields[1]);
  const auto number = parse_integer<unsigned>(fields[2]);
  if (!pid || !start_time || !number) return std::nullopt;
  return Membership{{*pid, *start_time}, *number};
}

std::string Membership::text() const {
  return fmt::format("{}.{}.{}", process.pid, process.start_time, number);
}

Roster Roster::of(const std::string& pipe_directory) {
  return {place_for("ranks1", canonical(pipe_directory)), pipe_directory};
}

std::string Roster::private_pipe_directory(const std::string& job) { return place_for("job", job); }

std::string Roster::file(std::string_view state, const Membership& membership) const {
  return fmt::format("{}/{}.{}", path_, state, membership.text());
}

void Roster::join(const Membership& membership) const {
  const std::string path = file(kWaiting, membership);
  const auto created = [&] {  // The last rank out may remove the directory in between.
    if (mkdir(path_.c_str(), 0700) != 0 && errno != EEXIST) throw_errno("create", path_);
    if (Fd(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600))) return true;
    if (errno != ENOENT) throw_errno("create", path);
    return false;
  };
  if (!Deadline(5s).ask_until(created)) throw_errno("create", path, ENOENT);
}

bool Roster::has(const Membership& membership) const {
  return access(file(kWaiting, membership).c_str(), F_OK) == 0 ||
         access(file(kInside, membership).c_str(), F_OK) == 0;
}

void Roster::leave(const Membership& membership) const {
  const auto held = lock();
  if (!has(membership)) return;  // Another rank found it dead, and took over its duty.
  if (count_living(kWaiting, membership) + count_living(kInside, membership) == 0) {
    const bool is_private = parent_path(pipe_directory_) == parent_path(path_) &&
                            base_name(pipe_directory_).starts_with("job-");
    stop_own_daemon();
    // The message of a failure sends the user to the logs there.
    if (is_private && !read_file(file(kFailureFile))) remove_tree(pipe_directory_);
  }
  // Last, so that if this process is killed on the way, its watcher finishes the job.
  for (const std::string_view state : {kWaiting, kInside}) unlink(file(state, membership).c_str());
  rmdir(path_.c_str());
}

void Roster::sweep() const {
  const std::string state = parent_path(path_);
  for (const std::string& name : list_directory(state)) {
    if (!name.starts_with("job-")) continue;
    // A job in another PID namespace has its roster under another name, and so is passed over.
    const Roster other = of(fmt::format("{}/{}", state, name));
    struct stat status {};
    if (stat(other.path_.c_str(), &status) != 0) continue;
    if (std::time(nullptr) - status.st_mtime < kSecondsToReadLogs) continue;
    const Membership membership = Membership::next();
    other.forget_failure();
    other.join(membership);
    other.leave(membership);  // as the last one out, unless the job still runs
  }
}

std::optional<mps::Directory> Roster::lock() const {
  auto directory = mps::Directory::find("ranks' directory", path_, std::nullopt);
  if (directory && !directory->lock(Deadline(kTimeForLock))) {
    throw Error(Code::kTimeout, fmt::format("another rank keeps the lock on {}", path_),
                "`lslocks` shows which");
  }
  return directory;
}

void Roster::admit(const Membership& membership) const {
  const std::string inside = file(kInside, membership);
  if (rename(file(kWaiting, membership).c_str(), inside.c_str()) != 0)
    throw_errno("create", inside);
}

// It removes the files of the dead as it goes.
int Roster::count_living(std::string_view state, const std::optional<Membership>& except) const {
  int living = 0;
  for (const std::string& name : list_directory(path_)) {
    const auto membership = Membership::parse(name.substr(name.find('.') + 1));
    if (!membership || !name.starts_with(state) || (except && membership->text() == except->text()))
      continue;
    if (membership->process.alive()) {
      ++living;
    } else {
      unlink(file(name).c_str());
    }
  }
  return living;
}

bool Roster::anyone_inside() const { return count_living(kInside) > 0; }

std::optional<OwnDaemon> Roster::own_daemon() const {
  const std::vector<std::string> lines = read_lines(file(kDaemonFile));
  if (lines.size() != 2) return std::nullopt;
  OwnDaemon own{.settings = lines[1]};
  if (const auto membership = Membership::parse(lines[0])) own.process = membership->process;
  // If all the ranks and watchers were killed, somebody else may have started one there since.
  const auto running = mps::Daemon({pipe_directory_}).instance();
  if (!own.process || !running || running->process == own.process) return own;
  set_own_daemon(std::nullopt);
  return std::nullopt;
}

void Roster::set_own_daemon(const std::optional<OwnDaemon>& daemon) const {
  if (!daemon) {
    unlink(file(kDaemonFile).c_str());
    return;
  }
  const std::string process = daemon->process ? Membership{*daemon->process}.text() : "";
  write_lines(file(kDaemonFile), {process, daemon->settings});
}

void Roster::stop_own_daemon() const {
  if (!own_daemon()) return;
  mps::Daemon({pipe_directory_}).stop(Deadline(kTimeToStop));
  set_own_daemon(std::nullopt);
}

void Roster::record_failure(const Error& error, const std::string& settings) const {
  write_lines(file(kFailureFile), {std::to_string(ticks_since_boot()), settings,
                                   std::to_string(static_cast<int>(error.code())),
                                   printable(error.what()), Membership{Process::self()}.text()});
}

void Roster::throw_shared_failure(const std::string& settings) const {
  enum Line { kTime, kSettings, kCode, kMessage, kFirstTold };
  std::vector<std::string> lines = read_lines(file(kFailureFile));
  if (lines.size() <= kFirstTold || lines[kSettings] != settings) return;
  const Membership self{Process::self()};
  const auto time = parse_integer<std::uint64_t>(lines[kTime]).value_or(0);
  const bool recent = ticks_since_boot() - time < kFailureSeconds * sysconf(_SC_CLK_TCK);
  const bool told = std::count(lines.begin() + kFirstTold, lines.end(), self.text()) > 0;
  if (!recent || told || self.process.start_time > time) return;
  lines.push_back(self.text());
  write_lines(file(kFailureFile), lines);
  throw Error(Code{parse_integer<int>(lines[kCode]).value_or(int(Code::kMps))}, lines[kMessage]);
}

void Roster::forget_failure() const { unlink(file(kFailureFile).c_str()); }

}  // namespace gpuslice::ranks
