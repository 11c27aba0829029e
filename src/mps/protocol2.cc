#include "mps/protocol2.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "mps/keeper.h"

namespace gpuslice::mps {
namespace {

bool says(std::string_view reply, std::initializer_list<std::string_view> phrases) {
  const std::string lower = lower_case(reply);
  return std::any_of(phrases.begin(), phrases.end(), [&](std::string_view phrase) {
    return lower.find(phrase) != std::string::npos;
  });
}

bool is_missing_server(std::string_view reply) {
  return says(reply, {"server"}) && says(reply, {"not found", "no such", "invalid", "not exist"});
}

bool is_complaint(std::string_view reply) {
  return says(reply, {"invalid", "unknown", "unrecognized", "not found", "error", "fail", "cannot",
                      "unable", "denied", "not permitted", "not supported", "usage", "privilege",
                      "is required"});
}

std::optional<std::vector<pid_t>> read_pids(std::string_view reply) {
  std::vector<pid_t> pids;
  for (const std::string& word : words(reply, " ,\t\r\n")) {
    const auto pid = parse_integer<pid_t>(word);
    if (!pid || *pid < 0) return std::nullopt;
    pids.push_back(*pid);
  }
  return pids;
}

// "25.0", "25" or "25%".
std::optional<Compute> read_percentage(std::string_view reply) {
  double value = 0;
  const auto [end, error] = std::from_chars(reply.begin(), reply.end(), value);
  const std::string_view rest(end, reply.end());
  const bool in_range = value >= 0 && value <= 100;  // which NaN is not
  if (error != std::errc() || (!rest.empty() && rest != "%") || !in_range) {
    return std::nullopt;
  }
  return static_cast<Compute>(std::lround(value * 100));
}

// "1G", "512M" or a count of bytes. Nothing, or any word for "none", reads as exactly zero.
MemoryLimit read_limit(std::string_view reply) {
  const std::string_view number = reply.substr(0, reply.find_first_not_of("0123456789."));
  if (number.empty()) return {};
  const std::string unit =
      number.size() < reply.size() ? std::string(reply.substr(number.size())) : std::string("B");
  const bool is_zero = number.find_first_of("123456789") == std::string_view::npos;
  return {is_zero ? 0 : parse_size(std::string(number) + unit), parse_size("1" + unit)};
}

// "get_default_SETTING", or "get_SETTING PID".
std::string scoped(std::string_view verb, std::string_view setting, Scope scope) {
  return scope ? fmt::format("{}_{} {}", verb, setting, *scope)
               : fmt::format("{}_default_{}", verb, setting);
}

constexpr std::string_view kThreads = "active_thread_percentage";
constexpr std::string_view kMemory = "device_pinned_mem_limit";
constexpr const char* kMultiUser = "-multiuser-server";

// A front end that the daemon drops may print nothing and exit 0, just like one whose command has
// an empty reply (535 and 550; tests/mps/test_conversations.py). So each run also asks this, which
// always has an answer, and the run counts only if that answer is its last line.
constexpr const char* kReceipt = "get_default_active_thread_percentage\n";

// What comes before the receipt's answer. Its decimal point tells that from a small PID.
std::optional<std::string> before_receipt(std::string_view output) {
  output = trim(output);
  const std::size_t last_line = output.rfind('\n') + 1;
  const std::string_view receipt = output.substr(last_line);
  if (!read_percentage(receipt) || receipt.find('.') == std::string_view::npos) return std::nullopt;
  return std::string(output.substr(0, last_line));
}

}  // namespace

Error daemon_is_busy(const Site& site) {
  return {Code::kUnavailable,
          fmt::format("the MPS daemon in {} is busy with another caller", site.pipe_directory),
          fmt::format("close any {} that is open on it, or stop it", kControlProgram)};
}

Error server_is_starting(const Site& site) {
  return {Code::kUnavailable,
          fmt::format("the MPS daemon in {} is starting a server", site.pipe_directory),
          "try again, or allow more time"};
}

Error no_such_server(const Site& site, pid_t server) {
  return {Code::kNotFound,
          fmt::format("the MPS daemon in {} has no server {}", site.pipe_directory, server),
          "`gpuslice mps status` lists its servers"};
}

Command Protocol2::control() const {
  Command command{{control_program()}, clean_environment(), site_.account};
  command.environment.set(kPipeVariable, site_.pipe_directory);
  command.environment.set(kLogVariable, site_.log_directory);
  return command;
}

Outcome Protocol2::launch(const Launch& launch, Deadline deadline) const {
  Command command = control();
  command.environment = in_our_slice(std::move(command.environment));
  command.arguments.emplace_back("-d");
  if (launch.multi_user) command.arguments.emplace_back(kMultiUser);
  if (!launch.gpus.empty()) command.environment.set("CUDA_VISIBLE_DEVICES", join(launch.gpus, ","));
  if (const auto keeper = variable(kKeeperVariable)) {
    return run_in_keeper(*keeper, command, deadline);
  }
  put_server_on_path(command.environment);
  return run(command, deadline);
}

bool Protocol2::is_multi_user(const std::vector<std::string>& daemon_command) {
  return std::any_of(daemon_command.begin(), daemon_command.end(),
                     [](const std::string& flag) { return flag == kMultiUser || flag == "-M"; });
}

// Commands go on stdin, one to a run beside the receipt, since replies have no ends by which to
// tell them apart.
Protocol2::Reply Protocol2::run_once(const std::string& input, Deadline deadline) const {
  Outcome outcome = run(control(), deadline, input);
  if (!outcome.status) return {Presence::kHung};
  if (auto reply = before_receipt(outcome.out)) {
    outcome.out = *std::move(reply);
    // Beside a reply, stderr is somebody else's noise, such as the loader's.
    const bool on_stderr = trim(outcome.out).empty() && !says(outcome.err, {"ld.so"});
    return {Presence::kAnswers, std::string(trim(on_stderr ? outcome.err : outcome.out)), outcome};
  }
  const std::string all(trim(outcome.out + outcome.err));
  if (*outcome.status >= 126) return {Presence::kUnasked, all};
  if (says(all, {"cannot find mps"})) return {Presence::kAbsent, all};
  // Anything else is taken for a drop, whatever its status, if there is a socket to be dropped by.
  return {Daemon(site_).has_lost_socket() ? Presence::kAbsent : Presence::kBusy, all};
}

// MPS never runs a command that it drops, so it is safe to send it again.
Protocol2::Reply Protocol2::run_until_heard(const std::string& input, Deadline deadline) const {
  const Milliseconds allowed = deadline.left();
  Reply reply{};
  const auto got_through = [&] {
    const bool is_late_retry = reply.presence == Presence::kBusy && deadline.left() <= allowed / 2;
    Reply latest = run_once(input, deadline);
    // A retry that the deadline cuts short says nothing new.
    if (latest.presence != Presence::kHung || !is_late_retry) reply = std::move(latest);
    return reply.presence != Presence::kBusy;
  };
  deadline.ask_until(got_through, 100ms);
  if (reply.presence == Presence::kHung && Daemon(site_).is_starting_server()) {
    reply.presence = Presence::kStartingServer;
  }
  return reply;
}

Protocol2::Reply Protocol2::send(const std::string& command, Deadline deadline) const {
  return run_until_heard(fmt::format("{}\n{}", command, kReceipt), deadline);
}

std::string Protocol2::ask(const std::string& command, Deadline deadline) const {
  const Milliseconds allowed = deadline.left();
  Reply reply = send(command, deadline);
  const std::string& where = site_.pipe_directory;
  switch (reply.presence) {
    case Presence::kAnswers:
      break;
    case Presence::kAbsent:
      throw Error(Code::kMps,
                  fmt::format("no MPS daemon answers in {} ({})", where, printable(reply.text)),
                  "start one with `gpuslice mps start`");
    case Presence::kBusy:
      throw daemon_is_busy(site_);
    case Presence::kStartingServer:
      throw server_is_starting(site_);
    case Presence::kHung:
      throw Error(Code::kTimeout,
                  fmt::format("the MPS daemon in {} did not reply to '{}' in {}", where, command,
                              format_duration(allowed)),
                  "`gpuslice mps start` replaces a hung daemon");
    case Presence::kUnasked:
      throw Error(Code::kSystem,
                  fmt::format("{} could not run to its end ({})", kControlProgram,
                              reply.text.empty() ? "it was killed" : printable(reply.text)));
  }
  return std::move(reply.text);
}

// A rejected command exits 0 like any other, so it is known by its reply.
std::string Protocol2::ask_about(Scope scope, const std::string& command, Deadline deadline) const {
  std::string reply = ask(command, deadline);
  if (scope && is_missing_server(reply)) throw no_such_server(site_, *scope);
  if (is_complaint(reply)) reject(command, reply);
  return reply;
}

void Protocol2::reject(const std::string& command, const std::string& reply) const {
  throw Error(Code::kMps,
              fmt::format("the MPS daemon in {} answered '{}' with '{}'", site_.pipe_directory,
                          command, printable(reply.substr(0, 300))),
              "check that this driver's MPS has that command");
}

// It asks twice, since a server's start may end just as the first silence does.
Presence Protocol2::probe(Deadline deadline) const {
  const Presence first = run_until_heard(kReceipt, deadline.within(deadline.left() / 2)).presence;
  const bool is_open = first == Presence::kHung || first == Presence::kBusy;
  if (!is_open) return first;
  const Presence second = run_until_heard(kReceipt, deadline).presence;
  return second == Presence::kHung ? first : second;
}

void Protocol2::quit(Milliseconds grace, Deadline deadline) const {
  const auto seconds = std::max(1s, std::chrono::ceil<std::chrono::seconds>(grace));
  try {
    // A quit that was obeyed looks just like one that was dropped, and no receipt survives it. So
    // it is sent until there is no daemon to be found.
    run_until_heard(fmt::format("quit -t {}\n", seconds.count()), deadline);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): what does not quit is killed.
  }
}

Outcome Protocol2::quote(const std::string& command, Deadline deadline) const {
  return send(command, deadline).outcome;
}

std::vector<pid_t> Protocol2::server_list(Deadline deadline) const {
  const std::string command = "get_server_list";
  const std::string reply = ask(command, deadline);
  if (is_missing_server(reply)) return {};
  auto servers = read_pids(reply);
  if (!servers) reject(command, reply);
  return *std::move(servers);
}

Server::State Protocol2::server_state(pid_t server, Deadline deadline) const {
  using enum Server::State;
  const std::string reply = ask(fmt::format("get_server_status {}", server), deadline);
  for (const std::string& word : words(lower_case(reply), " :=,.\t\r\n")) {
    for (const Server::State state : {kInitializing, kActive, kFault}) {
      if (word == name_of(state)) return state;
    }
  }
  return kUnknown;
}

bool Protocol2::is_ready(pid_t server, Deadline deadline) const {
  return !ask_about(server, scoped("get", kThreads, server), deadline).empty();
}

std::vector<pid_t> Protocol2::client_list(pid_t server, Deadline deadline) const {
  const std::string command = fmt::format("get_client_list {}", server);
  const std::string reply = ask_about(server, command, deadline);
  auto clients = read_pids(reply);
  if (!clients) reject(command, reply);
  return *std::move(clients);
}

void Protocol2::start_server(uid_t uid, Deadline deadline) const {
  ask_about(kDefault, fmt::format("start_server -uid {}", uid), deadline);
}

Termination Protocol2::terminate_client(pid_t server, pid_t client, Deadline deadline) const {
  const Reply reply = send(fmt::format("terminate_client {} {}", server, client), deadline);
  if (reply.presence == Presence::kHung) return Termination::kHung;
  if (reply.presence != Presence::kAnswers) return Termination::kRefused;
  if (reply.text == "0") return Termination::kTerminated;
  const bool gone = is_missing_server(reply.text) || says(reply.text, {"invalid process"});
  return gone ? Termination::kNotAClient : Termination::kRefused;
}

Compute Protocol2::thread_percentage(Scope scope, Deadline deadline) const {
  const std::string command = scoped("get", kThreads, scope);
  const std::string reply = ask_about(scope, command, deadline);
  const auto percentage = read_percentage(reply);
  if (!percentage) reject(command, reply);
  return *percentage;
}

void Protocol2::set_thread_percentage(Scope scope, Compute percentage, Deadline deadline) const {
  std::string number = format_compute(percentage);
  number.pop_back();
  ask_about(scope, fmt::format("{} {}", scoped("set", kThreads, scope), number), deadline);
}

MemoryLimit Protocol2::memory_limit(Scope scope, int device, Deadline deadline) const {
  const std::string command = fmt::format("{} {}", scoped("get", kMemory, scope), device);
  const std::string reply = ask_about(scope, command, deadline);
  try {
    return read_limit(reply);
  } catch (const Error&) {
    reject(command, reply);
  }
}

void Protocol2::set_memory_limit(Scope scope, int device, Bytes limit, Deadline deadline) const {
  ask_about(scope, fmt::format("{} {} {}M", scoped("set", kMemory, scope), device, limit / kMiB),
            deadline);
}

Priority Protocol2::priority(Deadline deadline) const {
  const std::string command = "get_default_client_priority";
  const std::string reply = ask_about(kDefault, command, deadline);
  if (reply.ends_with('1') || says(reply, {"below"})) return Priority::kBelowNormal;
  if (reply.ends_with('0') || says(reply, {"normal"})) return Priority::kNormal;
  reject(command, reply);
}

void Protocol2::set_priority(Priority priority, Deadline deadline) const {
  ask_about(kDefault, fmt::format("set_default_client_priority {}", static_cast<int>(priority)),
            deadline);
}

}  // namespace gpuslice::mps
