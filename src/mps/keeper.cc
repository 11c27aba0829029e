// A keeper is not upgraded with the agent, so this exchange must stay as it is. The request is
// NAME=value entries, each ended by a zero byte: CUDA_ variables, and the fields named below. The
// reply is the exit status (nothing if the time ran out), a newline, and what the program said.
#include "mps/keeper.h"

#include <sys/socket.h>

#include <array>

#include "base/error.h"
#include "base/socket.h"
#include "base/text.h"
#include "mps/site.h"

namespace gpuslice::mps {
namespace {

constexpr const char* kVersion = "1";
constexpr std::string_view kCarried = "CUDA_";
constexpr std::size_t kLongestMessage = 16384;  // An idle socket takes this much without blocking.

void send_whole(const Fd& socket, std::string_view message) {
  send(socket.get(), message.data(), std::min(message.size(), kLongestMessage), MSG_NOSIGNAL);
  shutdown(socket.get(), SHUT_WR);
}

// Empty unless the other side finished in time.
std::string receive_whole(const Fd& socket, Deadline deadline) {
  std::string message;
  while (message.size() <= kLongestMessage && deadline.wait_for(socket.get(), POLLIN)) {
    std::array<char, 4096> chunk;
    const ssize_t count = recv(socket.get(), chunk.data(), chunk.size(), 0);
    if (count == 0) return message;
    if (count < 0 && errno != EAGAIN && errno != EINTR) break;
    if (count > 0) message.append(chunk.data(), count);
  }
  return {};
}

void carry_variables(const Environment& from, Environment& to) {
  for (const std::string& entry : from.entries()) {
    const std::size_t equals = entry.find('=');
    if (entry.starts_with(kCarried)) to.set(entry.substr(0, equals), entry.substr(equals + 1));
  }
}

}  // namespace

void require_programs() {
  control_program();
  if (!variable(kKeeperVariable)) server_program();
}

Outcome run_in_keeper(const std::string& socket, const Command& command, Deadline deadline) {
  Fd connection;
  if (!deadline.ask_until([&] { return bool(connection = connect_to(socket, deadline)); }, 100ms)) {
    throw Error(Code::kMps, fmt::format("no MPS keeper is listening at {}", socket),
                fmt::format("start it, or unset {}", kKeeperVariable));
  }
  Environment request;
  carry_variables(command.environment, request);
  request.set("version", kVersion);
  request.set("flags", join({command.arguments.begin() + 1, command.arguments.end()}, " "));
  request.set("milliseconds", std::to_string(deadline.left().count()));
  if (command.account) {
    request.set("uid", std::to_string(command.account->uid));
    request.set("gid", std::to_string(command.account->gid));
  }
  send_whole(connection, join(request.entries(), {"\0", 1}) + '\0');

  const std::string reply = receive_whole(connection, deadline);
  const std::size_t end = reply.find('\n');
  if (end == std::string::npos) {
    throw Error(Code::kMps, fmt::format("the MPS keeper at {} did not answer", socket),
                "see its log");
  }
  return {parse_integer<int>(reply.substr(0, end)), reply.substr(end + 1)};
}

void serve_as_keeper(const Fd& connection) {
  // Where the kernel names no peer, the socket's mode has kept other users out.
  if (const auto peer = peer_of(connection.get()); peer && peer->uid != geteuid()) {
    throw Error(Code::kDenied, "only the keeper's own user may start a daemon");
  }
  const Environment request = Environment::parse(receive_whole(connection, Deadline(5s)));
  const auto field = [&](const char* name) { return request.get(name).value_or(""); };
  Outcome outcome;
  try {
    if (field("version") != kVersion) {
      throw Error(Code::kInvalid, "the MPS keeper cannot read the request", "restart the keeper");
    }
    Command command{words(field("flags")), clean_environment()};
    command.arguments.insert(command.arguments.begin(), control_program());
    carry_variables(request, command.environment);
    put_server_on_path(command.environment);
    const auto uid = parse_integer<uid_t>(field("uid"));
    const auto gid = parse_integer<gid_t>(field("gid"));
    if (uid && gid) command.account = Credentials{*uid, *gid};
    const Milliseconds allowed(parse_integer<int>(field("milliseconds")).value_or(0));
    outcome = run(command, Deadline(allowed));
  } catch (const Error& error) {
    outcome = {127, error.what()};
  }
  send_whole(connection,
             fmt::format("{}\n{}{}", outcome.status ? std::to_string(*outcome.status) : "",
                         outcome.out, outcome.err));
}

}  // namespace gpuslice::mps
