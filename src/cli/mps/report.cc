// `gpuslice mps status` and `get`.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "cli/mps/command.h"
#include "ui/remark.h"
#include "ui/table.h"

namespace gpuslice::cli {
namespace {

using Json = nlohmann::ordered_json;

void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

struct Report {
  std::string pipe_directory;
  std::string state = "running";
  std::optional<mps::Instance> instance;
  std::vector<mps::Server> servers;
  mps::LogReport logs;
};

Report examine(const mps::Daemon& daemon, Deadline deadline) {
  mps::control_program();
  Report report{.pipe_directory = daemon.site().pipe_directory, .instance = daemon.instance()};
  try {
    report.servers = daemon.servers(deadline);
  } catch (const Error& error) {
    if (error.code() == Code::kTimeout) {
      report.state = "hung";
    } else if (error.code() == Code::kUnavailable) {
      report.state = daemon.is_starting_server() ? "starting" : "busy";
    } else if (error.code() == Code::kMps && !is_alive(daemon.presence(deadline))) {
      report.state = report.instance ? "starting" : "stopped";
    } else {
      throw;
    }
    for (const Process& server : daemon.server_processes()) report.servers.push_back({server.pid});
  }
  report.logs = daemon.read_logs();
  return report;
}

Json as_json(const Report& report) {
  Json json{{"pipe_directory", report.pipe_directory}, {"state", report.state}};
  if (report.instance) {
    json["pid"] = report.instance->process.pid;
    json["log_directory"] = report.instance->log_directory;
    json["multi_user"] = report.instance->launch.multi_user;
    if (!report.instance->launch.gpus.empty()) json["gpus"] = report.instance->launch.gpus;
  }
  json["servers"] = Json::array();
  for (const auto& [pid, state, clients] : report.servers) {
    Json& server = json["servers"].emplace_back(Json{{"pid", pid}, {"state", name_of(state)}});
    if (report.state == "running") server["clients"] = clients;
  }
  if (!report.logs.trouble.empty()) json["last_trouble"] = report.logs.trouble;
  return json;
}

std::string describe(const mps::Server& server) {
  std::vector<std::string> clients;
  clients.reserve(server.clients.size());
  for (const pid_t client : server.clients) clients.push_back(std::to_string(client));
  return fmt::format("{}, {}", name_of(server.state),
                     clients.empty() ? "no clients" : "clients " + join(clients, " "));
}

std::string as_text(const Report& report) {
  std::vector<Row> rows{{"Pipe directory", report.pipe_directory}, {"State", report.state}};
  if (report.instance) {
    const auto& [process, launch, log_directory] = *report.instance;
    rows.push_back(
        {"PID", std::to_string(process.pid) + (launch.multi_user ? ", multi-user" : "")});
    rows.push_back({"Log directory", log_directory});
    if (launch.gpus.empty()) rows.push_back({"Devices", "all"});
    for (std::size_t i = 0; i < launch.gpus.size(); ++i) {
      rows.push_back({fmt::format("Device {}", i), launch.gpus[i]});
    }
  }
  for (const mps::Server& server : report.servers) {
    rows.push_back({fmt::format("Server {}", server.pid),
                    report.state == "running" ? describe(server) : "its daemon does not answer"});
  }
  if (!report.logs.trouble.empty()) rows.push_back({"Last trouble", report.logs.trouble});
  return format_table(std::move(rows));
}

struct StatusOptions {
  MpsTarget target;
  bool json = false;
};

int status(const StatusOptions& options) {
  const Report report = examine(options.target.daemon(), Deadline(options.target.timeout));
  if (options.json) {
    print_json(as_json(report));
  } else {
    fmt::print("{}", as_text(report));
  }
  constexpr int kNotRunning = 3;  // as an init script has it
  return report.state == "running" ? 0 : kNotRunning;
}

struct Get {
  MpsTarget target;
  MpsScope scope;
  bool json = false;
};

// An older driver lacks the later settings, which is no reason to withhold the others.
template <typename Read>
void if_supported(Read read) {
  try {
    read();
  } catch (const Error& error) {
    if (error.code() != Code::kMps) throw;
    remark(error.cause());
  }
}

int get(const Get& options) {
  const mps::Daemon daemon = options.target.daemon();
  const Deadline deadline(options.target.timeout);
  const mps::Scope server = options.scope.server;

  const Compute threads = daemon.thread_percentage(server, deadline);
  Json json{{"thread_percentage", threads / 100.0}};
  std::vector<Row> rows{{"Thread percentage", format_compute(threads)}};

  if_supported([&] {
    for (const int device : options.scope.devices(daemon)) {
      const auto limit = daemon.memory_limit(server, device, deadline);
      Json& entry = json["memory_limits"].emplace_back(Json{{"device", device}});
      std::string text = "none";
      if (limit) {
        entry["at_least"] = limit->at_least;
        entry["below"] = limit->at_least + limit->step;
        text = format_size(limit->at_least) + (limit->step > kMiB ? " (MPS rounds down)" : "");
      }
      rows.push_back({fmt::format("Memory limit, device {}", device), text});
    }
  });
  if_supported([&] {
    const std::string priority(name_of(daemon.priority(deadline)));
    json["priority"] = priority;
    rows.push_back({"Priority", priority});
  });

  if (options.json) {
    print_json(json);
  } else {
    fmt::print("{}", format_table(std::move(rows)));
  }
  return 0;
}

}  // namespace

void add_mps_status_command(Parser& mps) {
  const auto options = std::make_shared<StatusOptions>();
  Parser command = mps.subcommand("status", "Show the daemon, its servers and their clients");
  options->target.add_options(command, 5s);
  command.flag("--json", options->json, "As JSON");
  command.footer("Exits 0 if the daemon answers, and 3 if it does not.");
  command.action([options] { return status(*options); });
}

void add_mps_get_command(Parser& mps) {
  const auto options = std::make_shared<Get>();
  Parser command = mps.subcommand("get", "Show the limits that new clients get");
  options->target.add_options(command, 10s);
  options->scope.add_options(command);
  command.flag("--json", options->json, "As JSON, with sizes in bytes");
  command.action([options] { return get(*options); });
}

}  // namespace gpuslice::cli
