// Asking a daemon, and telling it. Starting and stopping are in lifecycle.cc.
#include "mps/daemon.h"

#include <sys/un.h>
#include <unistd.h>

#include <algorithm>

#include "base/cold_start.h"
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "mps/members.h"
#include "mps/turn.h"

namespace gpuslice::mps {
namespace {

// Calls `use` with the directory that the running daemon logs in, if there is one that we may use.
template <typename Use>
void with_logs(const Daemon& daemon, Use use) {
  const Site& site = daemon.site();
  try {
    // A user's daemon does not get to tell root where to look.
    const auto running = site.account ? std::nullopt : daemon.instance();
    const std::string& path = running ? running->log_directory : site.log_directory;
    if (const auto logs = Directory::find(kLogRole, path, site.account)) use(*logs);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): MPS, too, goes on without its logs.
  }
}

std::vector<Server> list_servers(const Turn& turn, Deadline deadline) {
  std::vector<Server> servers;
  for (const pid_t pid : turn->server_list(deadline)) {
    try {
      servers.push_back({pid, turn->server_state(pid, deadline), turn->client_list(pid, deadline)});
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound) throw;  // Otherwise it has just exited.
    }
  }
  return servers;
}

// Asked first, because what MPS says about a server that it does not have varies.
void require_server(const Site& site, const Turn& turn, Scope scope, Deadline deadline) {
  if (!scope) return;
  const std::vector<pid_t> servers = turn->server_list(deadline);
  if (std::find(servers.begin(), servers.end(), *scope) == servers.end()) {
    throw no_such_server(site, *scope);
  }
  if (!deadline.ask_until([&] { return turn->is_ready(*scope, deadline); }, 100ms)) {
    throw server_is_starting(site);
  }
}

[[noreturn]] void throw_not_applied(const Site& site, const std::string& wanted,
                                    const std::string& found) {
  throw Error(Code::kMps,
              fmt::format("the MPS daemon in {} did not take {}: it reports {}",
                          site.pipe_directory, wanted, found),
              "check that this driver's MPS has that setting");
}

}  // namespace

void check_pipe_length(const std::string& pipe_directory) {
  // The longest socket's path must fit an address. MPS itself fails without a word about why.
  constexpr std::size_t kLongest =
      sizeof(sockaddr_un::sun_path) - sizeof("/control_privileged") - 1;
  static_assert(kLongest == 87);
  if (pipe_directory.size() > kLongest) {
    throw Error(Code::kInvalid,
                fmt::format("the MPS pipe directory {} is too long: {} bytes, where MPS allows {}",
                            pipe_directory, pipe_directory.size(), kLongest),
                "choose a shorter path");
  }
}

std::optional<Directory> find_pipe_directory(const Site& site) {
  check_pipe_length(site.pipe_directory);
  return Directory::find(kPipeRole, site.pipe_directory, site.account);
}

Daemon::Daemon(Site site) : site_(std::move(site)) {
  if (site_.pipe_directory.empty()) {
    throw Error(Code::kInvalid, "the MPS pipe directory is empty", "name a directory");
  }
  site_.pipe_directory = absolute_path(site_.pipe_directory);
  site_.log_directory =
      site_.log_directory.empty() ? site_.pipe_directory : absolute_path(site_.log_directory);
  if (site_.account && site_.account->uid == geteuid()) site_.account.reset();
}

void Daemon::check_path() const { find_pipe_directory(site_); }

Presence Daemon::presence(Deadline deadline) const {
  try {
    return Turn(site_, deadline)->probe(deadline);
  } catch (const Error&) {
    return Presence::kUnasked;
  }
}

std::optional<Instance> Daemon::instance() const {
  const auto process = find_daemon(site_, find_pipe_directory(site_));
  if (!process) return std::nullopt;
  const Environment environment = process->environment();
  return Instance{*process,
                  {words(environment.get("CUDA_VISIBLE_DEVICES").value_or(""), ", "),
                   Protocol2::is_multi_user(process->command())},
                  environment.get(kLogVariable).value_or("/var/log/nvidia-mps")};
}

std::vector<Process> Daemon::server_processes() const {
  return find_members(site_, find_pipe_directory(site_)).servers;
}

bool Daemon::is_starting_server() const {
  return std::ranges::any_of(server_processes(), [&](const Process& server) {
    return server.age() < kColdStart && server.pid != read_logs().ready_server;
  });
}

bool Daemon::has_lost_socket() const {
  return access((site_.pipe_directory + "/control").c_str(), F_OK) != 0 && errno == ENOENT;
}

std::vector<Server> Daemon::servers(Deadline deadline) const {
  return list_servers(Turn(site_, deadline), deadline);
}

Server Daemon::start_server(Deadline deadline, std::optional<uid_t> uid) const {
  const LogPosition before = read_logs().end;
  try {
    if (const Turn turn(site_, deadline); turn->server_list(deadline).empty()) {
      turn->start_server(uid.value_or(site_.account ? site_.account->uid : geteuid()), deadline);
    }
  } catch (const Error& error) {
    // The new server may silence the daemon before it has replied.
    if (error.code() != Code::kUnavailable || !is_starting_server()) throw;
  }

  // The daemon makes one try. Where it keeps no log, a failure shows only as a server that has
  // gone.
  LogReport logs;
  bool was_listed = false;
  bool has_failed = false;
  while (!deadline.passed() && !has_failed) {
    try {
      const Turn turn(site_, deadline);
      const std::vector<Server> servers = list_servers(turn, deadline);
      for (const Server& server : servers) {
        if (server.state == Server::State::kUnknown
                ? turn->is_ready(server.pid, deadline)
                : server.state != Server::State::kInitializing) {
          return server;
        }
      }
      has_failed = std::exchange(was_listed, !servers.empty()) && servers.empty();
    } catch (const Error& error) {
      constexpr Code kPassing[] = {Code::kTimeout, Code::kUnavailable, Code::kNotFound};
      if (std::ranges::count(kPassing, error.code()) == 0) throw;
    }
    poll(nullptr, 0, deadline.within(50ms).poll_timeout());
    logs = read_logs(before);
    has_failed = has_failed || logs.failed_servers > 0;
  }
  throw Error(has_failed ? Code::kMps : Code::kTimeout,
              fmt::format("the MPS server in {} {}{}", site_.pipe_directory,
                          has_failed ? "exits as it starts" : "did not start in time",
                          logs.trouble.empty() ? "" : fmt::format(" (its log: {})", logs.trouble)),
              "check that the GPU works without MPS and that nothing holds it exclusively");
}

Termination Daemon::terminate_client(pid_t server, pid_t client, Deadline deadline) const {
  return Turn(site_, deadline)->terminate_client(server, client, deadline);
}

Compute Daemon::thread_percentage(Scope scope, Deadline deadline) const {
  const Turn turn(site_, deadline);
  require_server(site_, turn, scope, deadline);
  return turn->thread_percentage(scope, deadline);
}

void Daemon::set_thread_percentage(Scope scope, Compute percentage, Deadline deadline) const {
  if (percentage < kWholeGpu / 100 || percentage > kWholeGpu) {
    throw Error(Code::kInvalid, "an MPS thread percentage must be from 1 to 100");
  }
  const Turn turn(site_, deadline);
  require_server(site_, turn, scope, deadline);
  turn->set_thread_percentage(scope, percentage, deadline);
  const Compute found = turn->thread_percentage(scope, deadline);
  const bool rounded = std::abs(found - percentage) < (found % 100 == 0 ? 100 : 10);
  if (!rounded) {
    throw_not_applied(site_, "a thread percentage of " + format_compute(percentage),
                      format_compute(found));
  }
}

std::optional<MemoryLimit> Daemon::memory_limit(Scope scope, int device, Deadline deadline) const {
  const Turn turn(site_, deadline);
  require_server(site_, turn, scope, deadline);
  const MemoryLimit limit = turn->memory_limit(scope, device, deadline);
  return limit.at_least > 0 ? std::optional(limit) : std::nullopt;
}

void Daemon::set_memory_limit(Scope scope, int device, Bytes limit, Deadline deadline) const {
  if (limit < kMiB) throw Error(Code::kInvalid, "an MPS memory limit must be at least 1M");
  limit -= limit % kMiB;
  const Turn turn(site_, deadline);
  require_server(site_, turn, scope, deadline);
  turn->set_memory_limit(scope, device, limit, deadline);
  const MemoryLimit found = turn->memory_limit(scope, device, deadline);
  if (!found.could_be(limit)) {
    throw_not_applied(site_, "a memory limit of " + format_size(limit),
                      found.at_least > 0 ? format_size(found.at_least) : "none");
  }
}

Priority Daemon::priority(Deadline deadline) const {
  return Turn(site_, deadline)->priority(deadline);
}

void Daemon::set_priority(Priority priority, Deadline deadline) const {
  const Turn turn(site_, deadline);
  turn->set_priority(priority, deadline);
  if (turn->priority(deadline) != priority) throw_not_applied(site_, "the priority", "the other");
}

LogReport Daemon::read_logs(LogPosition since) const {
  LogReport report{.end = since};
  with_logs(*this, [&](const Directory& logs) { report = mps::read_logs(logs, since); });
  return report;
}

bool Daemon::was_told_anything(LogPosition since) const {
  try {
    const auto logs = Directory::find(kLogRole, site_.log_directory, site_.account);
    const LogReport report = logs ? mps::read_logs(*logs, since) : LogReport();
    return report.told_to_set || report.told_to_leave;
  } catch (const Error&) {
    return false;  // Its user may have spoilt the directory.
  }
}

void Daemon::trim_logs() const {
  with_logs(*this, [](const Directory& logs) { mps::trim_logs(logs); });
}

}  // namespace gpuslice::mps
