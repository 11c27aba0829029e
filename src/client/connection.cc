#include "client/connection.h"

#include <sys/socket.h>

#include <array>

#include "base/files.h"
#include "base/socket.h"
#include "protocol/json.h"

namespace gpuslice {
namespace {

// In a user namespace, such as a rootless engine's, the real root is one of the users that have no
// ID. They all look like the owner of /proc, and cannot be told apart. So they are not
// trusted in /tmp, where anybody can make the directory.
bool may_run_agent_at(const StateDirectory& state, uid_t uid) {
  if (uid == 0 || uid == geteuid()) return true;
  const auto proc = in_user_namespace() ? status_of("/proc") : std::nullopt;
  return proc && proc->st_uid == uid && state.path() != StateDirectory::personal().path();
}

}  // namespace

bool in_user_namespace() {
  constexpr ino_t kInitialUserNamespace = 0xEFFFFFFD;  // PROC_USER_INIT_INO, fixed since Linux 3.8
  const auto status = status_of("/proc/self/ns/user");
  return status && status->st_ino != kInitialUserNamespace;
}

std::optional<Connection> Connection::open(const StateDirectory& state, Deadline deadline) {
  Fd socket = connect_to(state.socket(), deadline);
  if (!socket) return std::nullopt;
  if (const uid_t uid = listener_of(socket.get(), state.socket()); !may_run_agent_at(state, uid)) {
    throw Error(Code::kDenied, fmt::format("the agent at {} is run by user {}", state.path(), uid),
                fmt::format("set {} to a private directory", StateDirectory::kVariable));
  }
  if (!peer_of(socket.get())) pass_credentials(socket.get());
  return Connection(state, std::move(socket));
}

std::optional<pid_t> Connection::agents_pid() const {
  const std::optional<Peer> peer = peer_of(socket_.get());
  return peer && peer->pid != 0 ? std::optional(peer->pid) : std::nullopt;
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
      throw_silent();
    }
  }
}

bool Connection::hears_by(Deadline deadline) const {
  return !received_.empty() || deadline.wait_for(socket_.get(), POLLIN);
}

std::optional<protocol::Reply> Connection::receive(Deadline deadline) {
  std::size_t end = received_.find('\n');
  while (end == std::string::npos) {
    if (!deadline.wait_for(socket_.get(), POLLIN)) throw_silent();
    std::array<char, 65536> chunk;
    const ssize_t count = recv(socket_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (count <= 0) return std::nullopt;
    received_.append(chunk.data(), count);
    end = received_.find('\n', received_.size() - count);
  }
  const std::string line = received_.substr(0, end);
  received_.erase(0, end + 1);
  return protocol::decode<protocol::Reply>(line);
}

void Connection::throw_silent() const {
  throw Error(Code::kTimeout, fmt::format("the agent at {} does not answer", name_),
              "see its log, and restart it: running jobs are not affected");
}

}  // namespace gpuslice
