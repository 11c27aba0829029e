// The daemon's commands and the wording of their replies.
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "mps/daemon.h"

namespace sim::mps {

class Commands {
 public:
  // Thrown with the reply to a command that is not carried out.
  struct Rejection {
    std::string reply;
  };

  Commands(Daemon& daemon, const std::string& line, const Daemon::Peer& caller)
      : daemon_(daemon), caller_(caller), line_(line) {
    for (std::string_view rest = line; !rest.empty();) {
      if (const std::string_view word = take_until(rest, ' '); !word.empty()) {
        words_.push_back(word);
      }
    }
  }

  std::string run() {
    struct Command {
      std::string_view name;
      std::string (Commands::*run)();
      int since = 0;
    };
    static constexpr Command kCommands[] = {
        {"get_server_list", &Commands::list_servers},
        {"get_server_status", &Commands::server_status, kDriver550},
        {"start_server", &Commands::start_server},
        {"shutdown_server", &Commands::shut_server_down},
        {"get_client_list", &Commands::list_clients},
        {"get_device_client_list", &Commands::list_devices_and_clients},
        {"device_query", &Commands::list_devices, kDriver550 + 10},
        {"ps", &Commands::list_processes},
        {"set_default_active_thread_percentage", &Commands::set_default_percentage},
        {"get_default_active_thread_percentage", &Commands::default_percentage},
        {"set_active_thread_percentage", &Commands::set_percentage},
        {"get_active_thread_percentage", &Commands::percentage},
        {"set_default_device_pinned_mem_limit", &Commands::set_default_limit, 11050},
        {"get_default_device_pinned_mem_limit", &Commands::default_limit, 11050},
        {"set_device_pinned_mem_limit", &Commands::set_limit, 11050},
        {"get_device_pinned_mem_limit", &Commands::limit, 11050},
        {"terminate_client", &Commands::terminate_client, 11070},
        {"set_default_client_priority", &Commands::set_priority, 12020},
        {"get_default_client_priority", &Commands::priority, 12020},
        {"quit", &Commands::quit},
    };
    std::string help;
    for (const Command& command : kCommands) {
      if (command.since > daemon_.knob(Knob::driver_version)) continue;
      help += fmt::format("{}\n", command.name);
      if (command.name != word(0)) continue;
      if (daemon_.choice(Knob::mps_privileged) == "all" && !caller_.privileged) {
        throw Rejection{"Permission denied\n"};
      }
      return (this->*command.run)();
    }
    if (word(0) != "help" || daemon_.choice(Knob::mps_unknown_command) != "invalid") reject();
    return help;
  }

  bool has_quit() const { return has_quit_; }

 private:
  [[noreturn]] void reject() const {
    const std::string_view form = daemon_.choice(Knob::mps_unknown_command);
    if (form == "quoted") throw Rejection{fmt::format("Unknown command \"{}\"\n", word(0))};
    if (form == "named") throw Rejection{fmt::format("Unknown command: {}\n", line_)};
    throw Rejection{form == "silent" ? "" : "Invalid command\n"};
  }

  std::string_view word(size_t index) const { return index < words_.size() ? words_[index] : ""; }

  template <typename T>
  T valid(const std::optional<T>& value) const {
    if (!value) reject();
    return *value;
  }

  std::string acknowledge(std::string_view echo) const {
    return daemon_.choice(Knob::mps_acknowledge) == "echo" ? fmt::format("{}\n", echo) : "";
  }

  bool may_change() const {
    return caller_.privileged || daemon_.choice(Knob::mps_privileged) == "none";
  }

  // Driver 535 gives no reason.
  [[noreturn]] void refuse(std::string_view reason) const {
    const bool explains = daemon_.knob(Knob::driver_version) >= kDriver550;
    throw Rejection{fmt::format("Insufficient privileges for UID {}{}{}\n", caller_.credentials.uid,
                                explains ? ". " : "", explains ? reason : "")};
  }

  void require_owner(std::string_view reason) const {
    if (!may_change()) refuse(reason);
  }

  void require_owner_for_settings() const {
    if (daemon_.knob(Knob::driver_version) < kDriver550) return;
    require_owner(  // sic
        "Control deamon settings can only be modified by the user started it or by the root user.");
  }

  // These four take the index of the word that has the server's PID.
  bool is_listed(size_t index) const {
    return daemon_.server_ && daemon_.server_->pid == parse_number(word(index));
  }

  std::string not_found(size_t index) const {
    const std::string_view form = daemon_.choice(Knob::mps_unknown_server);
    const int64_t pid = form == "pid" ? parse_number(word(index)).value_or(0) : 0;
    return form == "bare" ? "Server not found\n" : fmt::format("Server {} not found\n", pid);
  }

  Daemon::Server& listed_server(size_t index = 1) const {
    if (!daemon_.server_ || !is_listed(index)) throw Rejection{not_found(index)};
    return *daemon_.server_;
  }

  // A command for one that is not ready yet is dropped, and only the log says so.
  Daemon::Server& server(size_t index = 1) const {
    Daemon::Server& listed = listed_server(index);
    if (daemon_.server_state() != ServerState::kInitializing) return listed;
    daemon_.say(fmt::format("Server {} is <busy>", listed.pid));
    throw Rejection{};
  }

  std::string list_servers() {
    if (daemon_.server_) return fmt::format("{}\n", daemon_.server_->pid);
    return daemon_.choice(Knob::mps_no_servers) == "empty" ? "" : "Server 0 not found\n";
  }

  std::string server_status() {
    const std::string_view form = daemon_.choice(Knob::mps_status);
    if (form == "unknown") reject();
    if (word(1).empty()) return "A server PID is required\n";
    const pid_t pid = listed_server().pid;
    const std::string_view names[] = {"INITIALIZING", "ACTIVE", "FAULT",
                                      daemon_.choice(Knob::mps_wedged_status)};
    const std::string_view name = names[static_cast<size_t>(daemon_.server_state())];
    return form == "bare" ? fmt::format("{}\n", name)
                          : fmt::format("Server {} status: {}\n", pid, name);
  }

  std::string start_server() {
    const auto given = word(1) == "-uid" ? parse_number(word(2)) : std::nullopt;
    if (!given) return "A user id (UID) is required to start a new server\n";
    const auto uid = static_cast<uid_t>(*given);
    if (uid != caller_.credentials.uid && (caller_.credentials.uid != 0 || geteuid() != 0)) {
      refuse("Only the root user may start server for another user.");
    }
    if (!daemon_.server_) daemon_.start_server(daemon_.multiuser_ ? 0 : uid);  // one try only
    return acknowledge(fmt::format("Starting new server for user {}", uid));
  }

  std::string shut_server_down() {
    Daemon::Server& leaving = server();
    require_owner("Only the root user may shutdown another user's server.");
    leaving.draining = true;
    if (word(2) == "-f") daemon_.dismiss_server(true);
    return acknowledge(fmt::format("Shutting down server {}", word(1)));
  }

  std::string list_clients() {
    const char separator = daemon_.choice(Knob::mps_client_list) == "lines" ? '\n' : ' ';
    std::string reply;
    for (const auto& client : server().clients) {
      reply += fmt::format("{}{}", client.credentials.pid, separator);
    }
    return reply.ends_with(' ') ? reply + '\n' : reply;
  }

  bool works_on(const Daemon::Peer& client, int gpu) const {
    return daemon_.machine_.account(client.account).gpus[gpu].contexts > 0;
  }

  std::string list_devices() {
    std::string reply;
    for (size_t ordinal = 0; const int gpu : daemon_.gpus_) {
      reply += fmt::format("{} {} {}\n", ordinal++, daemon_.machine_.uuid(gpu), kGpuName);
    }
    return reply;
  }

  std::string list_devices_and_clients() {
    if (!word(1).empty()) server();
    if (!daemon_.server_) return "";
    std::string reply;
    for (const int gpu : daemon_.gpus_) {
      reply += daemon_.machine_.uuid(gpu) + '\n';
      for (const auto& client : daemon_.server_->clients) {
        if (works_on(client, gpu)) reply += fmt::format("{}\n", client.credentials.pid);
      }
    }
    return reply;
  }

  template <typename Pid, typename Id, typename Namespace>
  std::string process_row(Pid pid, Id id, Pid server, std::string_view device, Namespace space,
                          std::string_view attributes, std::string_view command) const {
    const std::string_view form = daemon_.choice(Knob::mps_ps);
    if (form == "terse") {
      return fmt::format("{} {} {} {} {} {}\n", pid, id, server, device, space, command);
    }
    return fmt::format("{:<9} {:<4} {:<9} {:<23} {:<11} {}{}\n", pid, id, server, device, space,
                       command, form == "attributes" ? fmt::format("  {}", attributes) : "");
  }

  std::string list_processes() {
    if (word(1) == "-p" && !is_listed(2)) return not_found(2) + not_found(2) + '\n';
    if (!daemon_.server_ || daemon_.server_state() == ServerState::kInitializing) {
      return "Server not found\n";
    }
    const Daemon::Server& listed = *daemon_.server_;
    std::string rows;
    for (const auto& client : listed.clients) {
      const pid_t pid = client.credentials.pid;
      struct stat space {};
      stat(fmt::format("/proc/{}/ns/pid", pid).c_str(), &space);
      std::string command;
      std::getline(std::ifstream(fmt::format("/proc/{}/cmdline", pid)), command, '\0');
      for (int context = 0; const int gpu : daemon_.gpus_) {
        if (!works_on(client, gpu)) continue;
        rows += process_row(pid, context++, listed.pid, daemon_.machine_.uuid(gpu).substr(0, 22),
                            space.st_ino, "-", command);
      }
    }
    if (rows.empty() && daemon_.choice(Knob::mps_ps) == "terse") return "";
    return process_row<std::string_view>("PID", "ID", "SERVER", "DEVICE", "NAMESPACE", "ATTRIBUTES",
                                         "COMMAND") +
           rows;
  }

  // What follows the number is ignored.
  std::optional<double> percentage_in(size_t index) const {
    const double value = std::strtod(std::string(word(index)).c_str(), nullptr);
    return value > 0 && value <= 100 ? std::optional(value) : std::nullopt;
  }

  std::string default_percentage() { return fmt::format("{:.1f}\n", daemon_.default_percentage_); }

  std::string set_default_percentage() {
    require_owner_for_settings();
    daemon_.default_percentage_ = percentage_in(1).value_or(daemon_.default_percentage_);
    return default_percentage();
  }

  std::string percentage() {
    const int decimals = daemon_.choice(Knob::mps_percentage) == "decimal" ? 1 : 0;
    return fmt::format("{:.{}f}\n", server().settings.thread_percentage, decimals);
  }

  std::string set_percentage() {
    MpsWelcome& settings = server().settings;
    require_owner_for_settings();
    settings.thread_percentage = percentage_in(2).value_or(settings.thread_percentage);
    return percentage();
  }

  // Nothing is refused: a whole number, in MiB unless a G comes straight after it, or else no
  // limit.
  uint64_t limit_in(size_t index) const {
    const std::string text(word(index));
    char* unit = nullptr;
    const uint64_t number = std::strtoull(text.c_str(), &unit, 10);
    return number * (*unit == 'G' || *unit == 'g' ? 1024 * kMiB : kMiB);
  }

  std::string describe_limit(uint64_t bytes) const {
    if (bytes == 0 && daemon_.choice(Knob::mps_unset_limit) == "empty") return "";
    const std::string_view form = daemon_.choice(Knob::mps_limit);
    if (form == "bytes") return fmt::format("{}\n", bytes);
    if (form == "lossy" && bytes >= 1024 * kMiB) return fmt::format("{}G\n", bytes / kMiB / 1024);
    return fmt::format("{}M\n", bytes / kMiB);
  }

  std::string default_limit() {
    const auto& limits = daemon_.default_limits_;
    const auto latest = std::find_if(limits.rbegin(), limits.rend(),
                                     [&](const auto& entry) { return entry.first == word(1); });
    return describe_limit(latest == limits.rend() ? 0 : latest->second);
  }

  std::string set_default_limit() {
    require_owner_for_settings();
    // A UUID that names no GPU takes device 0's limit away, and sets none.
    const bool is_unknown =
        word(1).starts_with("GPU-") && !find_gpu(daemon_.machine_, daemon_.gpus_, word(1));
    daemon_.default_limits_.emplace_back(is_unknown ? "0" : word(1), is_unknown ? 0 : limit_in(2));
    return acknowledge(word(2));
  }

  std::string limit() {
    const MemoryLimits& limits = server().settings.memory_limits;
    return describe_limit(limits[valid(find_gpu(daemon_.machine_, daemon_.gpus_, word(2)))]);
  }

  std::string set_limit() {
    MemoryLimits& limits = server().settings.memory_limits;
    require_owner_for_settings();
    valid(find_gpu(daemon_.machine_, daemon_.gpus_, word(2)));
    const uint64_t bytes = limit_in(3);
    if (const auto gpu = daemon_.limited_gpu(word(2))) limits[*gpu] = bytes;
    return acknowledge(word(3));
  }

  std::string priority() { return fmt::format("{}\n", daemon_.default_priority_); }

  std::string set_priority() {
    require_owner_for_settings();
    const int64_t priority = parse_number(word(1)).value_or(0);
    if (priority > 1) return "Invalid priority value - must be 0 or 1!\n";
    daemon_.default_priority_ = priority;
    return acknowledge(word(1));
  }

  // The client is not killed: its calls fail from now on.
  std::string terminate_client() {
    if (!is_listed(1) || daemon_.server_state() == ServerState::kInitializing) {
      return fmt::format("{}Server {} not found!\n1\n", is_listed(1) ? "" : not_found(1),
                         parse_number(word(1)).value_or(0));
    }
    require_owner("Only the root user may terminate clients on another user's server.");
    const auto& clients = server().clients;
    const int64_t pid = parse_number(word(2)).value_or(0);
    const auto client = std::find_if(clients.begin(), clients.end(),
                                     [&](const auto& peer) { return peer.credentials.pid == pid; });
    if (client == clients.end()) return fmt::format("Invalid process {}!\n", pid);
    if (daemon_.knob(Knob::mps_terminate_hangs) != 0) {
      while (true) daemon_.stall();
    }
    if (daemon_.server_state() == ServerState::kWedged) return "807\n";
    Account& account = daemon_.machine_.account(client->account);
    const bool has_context = std::any_of(daemon_.gpus_.begin(), daemon_.gpus_.end(),
                                         [&](int gpu) { return works_on(*client, gpu); });
    if (!has_context || account.error == kTerminatedError) return "201\n";
    account.error = kTerminatedError;
    sleep_for(20 * kMillisecond);
    daemon_.machine_.cancel_work(client->account);
    return "0\n";
  }

  std::string quit() {
    if (!may_change()) return "Not enough privilege to execute quit command\n";
    const int64_t forever = int64_t{1} << 30;
    const int64_t seconds =
        word(1) == "-t" ? std::min(valid(parse_number(word(2))), forever) : forever;
    daemon_.quit_deadline_ = now() + seconds * 1000 * kMillisecond;
    has_quit_ = true;
    return "";
  }

  Daemon& daemon_;
  const Daemon::Peer& caller_;
  std::string_view line_;
  std::vector<std::string_view> words_;
  bool has_quit_ = false;
};

std::optional<std::string> Daemon::execute(const std::string& line, const Peer& caller) {
  try {
    Commands commands(*this, line, caller);
    const std::string reply = commands.run();
    return commands.has_quit() ? std::nullopt : std::optional(reply);
  } catch (const Commands::Rejection& rejection) {
    return rejection.reply;
  }
}

}  // namespace sim::mps
