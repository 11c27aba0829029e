#include "client/reach.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/cold_start.h"
#include "base/files.h"
#include "base/installation.h"
#include "base/resource_limits.h"
#include "base/spawn.h"
#include "base/text.h"
#include "base/utf8.h"
#include "mps/site.h"

namespace gpuslice {
namespace {

// For a system agent that is being restarted to begin starting.
constexpr Milliseconds kRestartTimeout = 5s;
// For the holder of the start lock to get an agent on its way.
constexpr Milliseconds kStarterTimeout = 500ms;
constexpr off_t kLongestLog = 4 << 20;

// The agent tells a job where its slice is in JSON, which cannot carry other bytes than UTF-8, and
// Slurm's hook passes that on as a line of text.
void require_plain_path(const StateDirectory& state) {
  for (std::string_view left = state.path(); !left.empty();) {
    const std::size_t size = first_character(left).size;
    const bool is_stray_byte = size == 1 && static_cast<unsigned char>(left.front()) >= 0x80;
    if (is_stray_byte || left.front() == '\n') {
      throw Error(
          Code::kInvalid,
          fmt::format(
              "the state directory {} has a line break in its path, or bytes that are not UTF-8",
              printable(state.path())),
          fmt::format("set {} to another directory", StateDirectory::kVariable));
    }
    left.remove_prefix(size);
  }
}

Fd open_log(const StateDirectory& state) {
  if (struct stat status{};
      stat(state.log().c_str(), &status) == 0 && status.st_size > kLongestLog) {
    rename(state.log().c_str(), (state.log() + ".old").c_str());
  }
  return open_file(state.log(), O_WRONLY | O_CREAT | O_APPEND);
}

// The new agent says on its stdin, which is a socket, whether it is serving.
void start_agent(const StateDirectory& state, Deadline deadline) {
  Command command{{installed_program("gpusliced"), "--on-demand"}, mps::clean_environment()};
  command.environment.set(StateDirectory::kVariable, state.path());
  const auto reply =
      Connection(state, start_detached(command, open_log(state).get())).receive(deadline);
  if (!reply) throw Error(Code::kUnavailable, "the agent died as it started", "see " + state.log());
  if (const auto* failure = std::get_if<protocol::Failure>(&*reply)) throw failure->error();
}

// An agent holds its directory's lock from before it first calls the driver.
bool has_agent_on_its_way(const StateDirectory& state) {
  const Fd directory(open(state.path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return directory && flock(directory.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

// Keeps a crowd of commands from each starting an agent. It is only an economy, since of several
// agents all but one find the directory taken, and leave.
class StartLock {
 public:
  explicit StartLock(const StateDirectory& state) {
    state.claim();
    file_ = open_file(state.start_lock(), O_RDWR | O_CREAT);
  }
  bool try_lock() const { return flock(file_.get(), LOCK_EX | LOCK_NB) == 0; }

 private:
  Fd file_;
};

// The lock's holder may have been stopped, as by Ctrl-Z. So it is waited for only while an agent is
// on its way, and for a moment more.
std::optional<Connection> start_on_demand(const StateDirectory& state, Deadline deadline) {
  const StartLock lock(state);
  Deadline holders_turn(kStarterTimeout);
  std::optional<Connection> connection;
  deadline.ask_until([&] {
    const bool has_lock = lock.try_lock();
    connection = Connection::open(state, deadline);
    if (connection) return true;
    if (!has_lock && has_agent_on_its_way(state)) holders_turn = Deadline(kStarterTimeout);
    if (!has_lock && !holders_turn.passed()) return false;
    start_agent(state, deadline);
    return bool(connection = Connection::open(state, deadline));
  });
  return connection;
}

std::optional<Connection> await_agent(const StateDirectory& state, Deadline deadline) {
  const Deadline cold_start(deadline.left() + kColdStart);
  if (state.allows_agent_on_demand()) return start_on_demand(state, cold_start);
  const Deadline restart = deadline.within(kRestartTimeout);
  std::optional<Connection> connection;
  cold_start.ask_until([&] {
    connection = Connection::open(state, cold_start);
    return connection || (restart.passed() && !has_agent_on_its_way(state));
  });
  return connection;
}

// The start lock is held throughout, or a queued command that lost the old agent could start the
// new one under its own low limits. An agent that somebody started by hand refuses to retire.
void replace_agent(const StateDirectory& state, Connection old, Deadline deadline) {
  const StartLock lock(state);
  Deadline(kStarterTimeout).ask_until([&] { return lock.try_lock(); });
  old.send(protocol::Retire{}, deadline);
  const auto reply = old.receive(deadline);
  if (reply && std::holds_alternative<protocol::Done>(*reply)) {
    start_agent(state, Deadline(deadline.left() + kColdStart));
  }
}

}  // namespace

Connection reach_agent(const StateDirectory& state, StartAgent start, Deadline deadline) {
  require_plain_path(state);
  std::optional<Connection> connection = Connection::open(state, deadline);
  if (!connection && start == StartAgent::kIfNeeded) connection = await_agent(state, deadline);
  if (connection) return *std::move(connection);
  throw Error(Code::kUnavailable, fmt::format("no agent is running at {}", state.path()),
              state.allows_agent_on_demand()
                  ? "start gpusliced"
                  : "root must start it, as by 'systemctl start gpusliced'");
}

Connection reach_uncramped_agent(const StateDirectory& state, StartAgent start, Deadline deadline) {
  const Milliseconds timeout = deadline.left();
  Connection connection = reach_agent(state, start, deadline);
  if (start == StartAgent::kNever || !state.allows_agent_on_demand()) return connection;
  const std::optional<pid_t> agent = connection.agents_pid();
  if (!agent || !could_give_higher_limits_than(*agent)) return connection;
  replace_agent(state, std::move(connection), Deadline(timeout));
  return reach_agent(state, start, Deadline(timeout));
}

}  // namespace gpuslice
