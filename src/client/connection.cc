#include "client/connection.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>

#include "base/cold_start.h"
#include "base/files.h"
#include "base/installation.h"
#include "base/socket.h"
#include "base/spawn.h"
#include "mps/site.h"
#include "protocol/json.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kRestartTimeout = 5s;
constexpr off_t kLongestLog = 4 << 20;

[[noreturn]] void throw_silent(const std::string& name) {
  throw Error(Code::kTimeout, fmt::format("the agent at {} does not answer", name),
              "see its log, and restart it: running jobs are not affected");
}

// Nothing at end of file.
std::optional<std::string> read_line(int socket, std::string& buffer, Deadline deadline,
                                     const std::string& name) {
  std::size_t end = buffer.find('\n');
  while (end == std::string::npos) {
    if (!deadline.wait_for(socket, POLLIN)) throw_silent(name);
    std::array<char, 65536> chunk;
    const ssize_t count = recv(socket, chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (count <= 0) return std::nullopt;
    buffer.append(chunk.data(), count);
    end = buffer.find('\n', buffer.size() - count);
  }
  std::string line = buffer.substr(0, end);
  buffer.erase(0, end + 1);
  return line;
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
  const Fd report = start_detached(command, open_log(state).get());
  std::string buffer;
  const auto line = read_line(report.get(), buffer, deadline, state.path());
  if (!line) throw Error(Code::kUnavailable, "the agent died as it started", "see " + state.log());
  const auto reply = protocol::decode<protocol::Reply>(*line);
  if (const auto* failure = std::get_if<protocol::Failure>(&reply)) throw failure->error();
}

Fd connect_on_demand(const StateDirectory& state, Deadline deadline) {
  state.claim();
  const Fd lock = open_file(state.start_lock(), O_RDWR | O_CREAT);
  Fd socket;
  deadline.ask_until([&] {
    const bool our_turn = flock(lock.get(), LOCK_EX | LOCK_NB) == 0;
    socket = connect_to(state.socket(), deadline);
    if (!socket && our_turn) {
      start_agent(state, deadline);
      socket = connect_to(state.socket(), deadline);
    }
    return bool(socket);
  });
  return socket;
}

// An agent holds its directory's lock from before it first calls the driver.
bool has_agent_on_its_way(const StateDirectory& state) {
  const Fd directory(open(state.path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return directory && flock(directory.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

Fd await_agent(const StateDirectory& state, Deadline deadline) {
  const Deadline cold_start(deadline.left() + kColdStart);
  if (state.allows_agent_on_demand()) return connect_on_demand(state, cold_start);
  const Deadline restart = deadline.within(kRestartTimeout);
  Fd socket;
  cold_start.ask_until([&] {
    socket = connect_to(state.socket(), cold_start);
    return socket || (restart.passed() && !has_agent_on_its_way(state));
  });
  return socket;
}

}  // namespace

Connection::Connection(const StateDirectory& state, StartAgent start, Deadline deadline)
    : name_(state.path()), socket_(connect_to(state.socket(), deadline)) {
  if (!socket_ && start == StartAgent::kIfNeeded) {
    const Clock::time_point began = Clock::now();
    socket_ = await_agent(state, deadline);
    agents_start_ = std::chrono::ceil<Milliseconds>(Clock::now() - began);
  }
  if (!socket_) {
    throw Error(Code::kUnavailable, fmt::format("no agent is running at {}", name_),
                state.allows_agent_on_demand()
                    ? "start gpusliced"
                    : "root must start it, as by 'systemctl start gpusliced'");
  }
  if (const uid_t uid = listener_of(socket_.get(), state.socket()); uid != 0 && uid != geteuid()) {
    throw Error(Code::kDenied, fmt::format("the agent at {} is run by user {}", name_, uid),
                fmt::format("set {} to a private directory", StateDirectory::kVariable));
  }
  if (!peer_of(socket_.get())) pass_credentials(socket_.get());
}

void Connection::send(const protocol::Call& call, Deadline deadline) {
  const std::string line = protocol::encode(call);
  if (line.size() > protocol::kMaxCallSize) {
    throw Error(Code::kInvalid,
                fmt::format("the request is over {} bytes long", protocol::kMaxCallSize),
                "shorten its names and lists");
  }
  for (std::string_view left = line; !left.empty();) {
    const ssize_t count = ::send(socket_.get(), left.data(), left.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      left.remove_prefix(count);
    } else if (errno != EAGAIN && errno != EINTR) {
      return;
    } else if (!deadline.wait_for(socket_.get(), POLLOUT)) {
      throw_silent(name_);
    }
  }
}

std::optional<protocol::Reply> Connection::receive(Deadline deadline) {
  const auto line = read_line(socket_.get(), received_, deadline, name_);
  if (!line) return std::nullopt;
  return protocol::decode<protocol::Reply>(*line);
}

}  // namespace gpuslice
