// Starting and stopping a daemon.
#include <sys/resource.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/text.h"
#include "mps/daemon.h"
#include "mps/keeper.h"
#include "mps/members.h"
#include "mps/turn.h"

namespace gpuslice::mps {
namespace {

constexpr Milliseconds kSilenceOfAHungDaemon = 5s;
constexpr Milliseconds kTimeToQuit = 2s;  // beyond the clients' grace
constexpr Milliseconds kTimeToDie = 5s;   // A server gives its GPU memory back as it goes.

std::vector<Process> in_killing_order(const Members& members) {
  std::vector<Process> all = members.daemons;  // first, or they would start new servers
  all.insert(all.end(), members.servers.begin(), members.servers.end());
  return all;
}

// NVIDIA advises this many descriptors. Servers inherit the daemon's limit.
void allow_many_clients(const Process& daemon) {
  rlimit limit{};
  if (prlimit(daemon.pid, RLIMIT_NOFILE, nullptr, &limit) != 0 || !daemon.alive()) return;
  limit.rlim_cur = std::clamp<rlim_t>(16384, limit.rlim_cur, limit.rlim_max);
  prlimit(daemon.pid, RLIMIT_NOFILE, &limit, nullptr);
}

// The steps of a start or a stop, taken with the directory open and, if it could be had, locked.
class Lifecycle {
 public:
  Lifecycle(const Site& site, std::optional<Directory> directory)
      : site_(site), directory_(std::move(directory)), protocol_(site) {}

  bool lock(Deadline deadline) { return !directory_ || directory_->lock(deadline); }
  Members members() const { return find_members(site_, directory_); }

  Presence probe(Deadline deadline) const {
    return directory_ && find_control_program() ? protocol_.probe(deadline) : Presence::kAbsent;
  }

  // Whether anything at all shows itself behind the socket.
  bool is_there(Deadline deadline) const {
    const Presence presence = probe(deadline);
    return presence != Presence::kAbsent && presence != Presence::kUnasked;
  }

  // Like probe, but a daemon that is still on its way up is waited for.
  Presence await(Deadline deadline) const {
    Presence presence = probe(deadline);
    while (presence == Presence::kAbsent && !deadline.passed() && find_daemon(site_, directory_)) {
      poll(nullptr, 0, 50);
      presence = probe(deadline);
    }
    return presence;
  }

  // It is a common name for a file, and MPS takes over whatever has it.
  void require_no_clash() const {
    const mode_t type = directory_ ? directory_->type_of("control") : 0;
    if (type == 0 || type == S_IFSOCK) return;
    throw Error(Code::kInvalid,
                fmt::format("{}/control is in the way of MPS's socket", site_.pipe_directory),
                "give MPS a pipe directory of its own");
  }

  // Root's daemon may be used by anybody, but its socket would also let anybody tell it to quit.
  void require_ours_to_stop(Deadline deadline) const {
    if (geteuid() == 0 || !directory_ || directory_->status().st_uid != 0) return;
    const auto daemon = find_daemon(site_, directory_);
    if (daemon ? daemon->uid() == geteuid() : !is_there(deadline)) return;
    throw Error(Code::kDenied,
                fmt::format("the MPS daemon in {} is another user's", site_.pipe_directory),
                "act as that user, or choose another directory");
  }

  Stopped stop(Milliseconds grace, Deadline deadline) const {
    const Members before = members();
    const Deadline politely = deadline.within(std::min(grace + kTimeToQuit, deadline.left() / 2));
    // With no process to be seen, there may still be a daemon in another PID namespace.
    const bool unseen = before.daemons.empty() && is_there(politely);
    if (unseen || !before.daemons.empty()) {
      protocol_.quit(grace, politely);
      // Its reply may come a moment before its exit.
      for (const Process& daemon : before.daemons) daemon.wait_until_gone(politely.within(500ms));
    }
    const bool killed = kill(in_killing_order(before), deadline);
    if (unseen && is_there(Deadline(1s))) {
      throw Error(Code::kMps,
                  fmt::format("the MPS daemon in {} does not quit, and none of the processes that "
                              "can be seen from here is proven to be it",
                              site_.pipe_directory),
                  "stop it from where it was started");
    }
    if (directory_) {
      for (const char* name : {"control", "control_privileged"}) {
        if (directory_->type_of(name) == S_IFSOCK) directory_->remove(name);
      }
      directory_->remove(kPidFile);
    }
    if (killed) return Stopped::kKilled;
    return unseen || !before.empty() ? Stopped::kQuit : Stopped::kWasNotRunning;
  }

  // Kills `known` and every other member. False if they had all gone.
  bool kill(std::vector<Process> known, Deadline deadline) const {
    const Deadline limit(std::max(deadline.left(), kTimeToDie));
    bool killed = false;
    for (;; known.clear()) {  // A daemon may have started a server since it was last looked at.
      const std::vector<Process> found = in_killing_order(members());
      known.insert(known.begin(), found.begin(), found.end());
      std::erase_if(known, [](const Process& process) { return !process.alive(); });
      if (known.empty()) return killed;
      const bool too_late = limit.passed();
      for (const Process& process : known) process.signal(SIGKILL);
      killed = true;
      for (const Process& process : known) {
        if (process.wait_until_gone(limit) && !too_late) continue;
        throw Error(Code::kGpuFault,
                    fmt::format("MPS process {} of {} is still there after SIGKILL", process.pid,
                                site_.pipe_directory),
                    "it is probably stuck in the driver: reset the GPU or reboot the node");
      }
    }
  }

  // What went wrong, if anything did.
  std::optional<std::string> launch(const Launch& launch, const Directory& logs, LogPosition before,
                                    Deadline deadline) const {
    const Milliseconds allowed = deadline.left();
    const Outcome outcome = protocol_.launch(launch, deadline);
    const std::string said = printable(join(words(outcome.out + outcome.err), " ").substr(0, 300));
    const std::string quoted = said.empty() ? "" : fmt::format(" and said '{}'", said);
    if (outcome.status.value_or(0) != 0) {
      return fmt::format("{} exited with status {}{}", kControlProgram, outcome.status.value_or(0),
                         quoted);
    }
    bool died = false;
    const auto settled = [&] {
      if (is_alive(protocol_.probe(deadline))) return true;
      // Not being found is no proof of death unless it has shown, by logging, that it had started.
      died = read_logs(logs, before).end != before && members().daemons.empty();
      return died;
    };
    if (!outcome.status || !deadline.ask_until(settled, 100ms)) {
      return fmt::format("the daemon did not answer in {}{}", format_duration(allowed), quoted);
    }
    if (died) return fmt::format("the daemon exited at once{}", quoted);
    if (const auto daemon = find_daemon(site_, directory_)) allow_many_clients(*daemon);
    return std::nullopt;
  }

 private:
  const Site& site_;
  std::optional<Directory> directory_;
  Protocol2 protocol_;
};

}  // namespace

Started Daemon::start(const Launch& launch, Deadline deadline) const {
  check_path();
  require_programs();
  if (launch.multi_user && (geteuid() != 0 || site_.account)) {
    throw Error(Code::kDenied, "only root can run MPS in multi-user mode",
                "run it as root, or leave that mode off");
  }
  const mode_t mode = launch.multi_user ? 0711 : 0700;
  Lifecycle lifecycle(site_, Directory::make(kPipeRole, site_.pipe_directory, site_.account, mode));
  if (!lifecycle.lock(deadline)) {
    throw Error(Code::kTimeout,
                fmt::format("another process keeps the lock on {}", site_.pipe_directory),
                "`lslocks` shows which");
  }

  const Milliseconds timeout = std::min(kSilenceOfAHungDaemon, deadline.left() / 3);
  Presence presence = lifecycle.await(Deadline(timeout));
  while (presence == Presence::kStartingServer && deadline.left() > timeout) {
    presence = lifecycle.probe(Deadline(timeout));
  }
  if (presence == Presence::kAnswers) return Started::kReused;
  if (presence == Presence::kBusy) throw daemon_is_busy(site_);
  if (presence == Presence::kStartingServer) throw server_is_starting(site_);
  if (presence == Presence::kUnasked && instance()) {
    throw Error(Code::kSystem,
                fmt::format("{} could not run to its end, so the daemon in {} cannot be asked",
                            kControlProgram, site_.pipe_directory),
                "run it by hand to see why");
  }
  // A healthy daemon must not be killed because the caller was in a hurry, or waited for the lock.
  if (presence == Presence::kHung && timeout < 500ms) {
    throw Error(Code::kTimeout,
                fmt::format("no time was left to ask the MPS daemon in {}", site_.pipe_directory),
                "allow more time");
  }
  lifecycle.require_ours_to_stop(Deadline(timeout));
  lifecycle.require_no_clash();
  const Directory logs = Directory::make(kLogRole, site_.log_directory, site_.account, 0700);
  const Stopped old = lifecycle.stop(1s, deadline.within(deadline.left() / 2));

  const LogPosition before = mps::read_logs(logs, {}).end;
  const auto failure = lifecycle.launch(launch, logs, before, deadline);
  if (!failure) return old == Stopped::kWasNotRunning ? Started::kFresh : Started::kReplaced;
  // Somebody who does not take our lock may have started one at the same moment.
  if (is_alive(lifecycle.probe(deadline.within(timeout)))) return Started::kReused;

  lifecycle.kill({}, deadline);
  const LogReport report = mps::read_logs(logs, before);
  const std::string& line = report.trouble.empty() ? report.last_line : report.trouble;
  throw Error(Code::kMps,
              fmt::format("MPS did not start in {}: {}{}", site_.pipe_directory, *failure,
                          line.empty() ? "" : fmt::format(" (its log: {})", line)),
              fmt::format("see the logs in {}, and check that the driver works and that the pipe "
                          "directory is writable and on a local file system",
                          site_.log_directory));
}

Stopped Daemon::stop(Deadline deadline, Milliseconds grace) const {
  Lifecycle lifecycle(site_, find_pipe_directory(site_));
  lifecycle.lock(deadline.within(deadline.left() / 4));  // Its holder may be waiting on a hang.
  lifecycle.require_ours_to_stop(deadline.within(deadline.left() / 4));
  return lifecycle.stop(grace, deadline);
}

}  // namespace gpuslice::mps
