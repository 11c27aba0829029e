#include "cli/mps/command.h"

#include <algorithm>
#include <numeric>

#include "base/cold_start.h"
#include "base/error.h"
#include "base/text.h"
#include "cli/commands.h"
#include "entry/enclosing.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

int read_number(const std::string& text, int least, const char* what) {
  const auto number = parse_integer<int>(text);
  if (number && *number >= least) return *number;
  throw Error(Code::kInvalid, fmt::format("'{}' is not {}", text, what),
              "`gpuslice mps status` lists them");
}

struct Start {
  MpsTarget target;
  std::optional<std::string> log_directory;
  std::optional<std::string> gpus;
  bool multi_user = false;
  bool server = false;
};

// A daemon that was there is never changed, so it has to be able to do what was asked.
void require_suitable(const mps::Daemon& daemon, const mps::Launch& wanted) {
  if (wanted.gpus.empty() && !wanted.multi_user) return;
  const auto refuse = [&](const std::string& why) {
    return Error(
        Code::kExists,
        fmt::format("an MPS daemon already runs in {}, and {}", daemon.site().pipe_directory, why),
        "stop it first, or choose another --pipe-dir");
  };
  const auto running = daemon.instance();
  if (!running) throw refuse("how it was started cannot be seen from here");
  if (wanted.multi_user && !running->launch.multi_user) throw refuse("is not multi-user");
  const std::vector<std::string> has = gpus_of(*running);
  for (const std::string& uuid : wanted.gpus) {
    if (std::count(has.begin(), has.end(), uuid) == 0) throw refuse("does not have " + uuid);
  }
}

// MPS numbers a daemon's GPUs afresh, so ordinals that were right outside it are wrong under it.
// UUIDs are right in both places.
void print_variables(const mps::Daemon& daemon, const std::vector<std::string>& gpus) {
  fmt::print("export {}={}\n", mps::kPipeVariable, shell_quote(daemon.site().pipe_directory));
  if (!gpus.empty()) fmt::print("export CUDA_VISIBLE_DEVICES={}\n", shell_quote(join(gpus, ",")));
}

int start(const Start& options) {
  const mps::Daemon daemon = options.target.own_daemon(options.log_directory.value_or(""));
  const mps::Launch launch{wanted_gpus(options.gpus), options.multi_user};
  const Deadline deadline(options.target.timeout);
  const mps::Started started = daemon.start(launch, deadline);
  const bool reused = started == mps::Started::kReused;
  if (reused) require_suitable(daemon, launch);

  std::string server;
  try {
    if (options.server) server = fmt::format(", with server {}", daemon.start_server(deadline).pid);
  } catch (const Error&) {
    if (!reused) daemon.stop(Deadline(options.target.timeout));
    throw;
  }
  const char* done = reused                            ? "Reusing the MPS daemon"
                     : started == mps::Started::kFresh ? "Started an MPS daemon"
                                                       : "Replaced a hung or dead MPS daemon";
  remark(fmt::format("{} in {}{}.", done, daemon.site().pipe_directory, server));
  if (reused && options.log_directory) remark("It keeps the log directory that it started with.");
  print_variables(daemon, launch.gpus);
  return 0;
}

void add_mps_start_command(Parser& mps) {
  const auto options = std::make_shared<Start>();
  Parser command = mps.subcommand("start", "Start a daemon, and print what its clients must set");
  options->target.add_options(command, 20s + kColdStart);
  command.option("--log-dir", "DIR", options->log_directory, "Default: the pipe directory");
  command.option("--gpu", "ID,...", options->gpus,
                 "Indices or UUIDs. Default: all that CUDA_VISIBLE_DEVICES allows");
  command.flag("--server", options->server, "Start its server too, which shows that the GPUs work");
  command.flag("--multi-user", options->multi_user,
               "Serve every user, with no isolation between them (root only)");
  command.footer("Example: eval \"$(gpuslice mps start --gpu 2,3)\"");
  command.action([options] { return start(*options); });
}

struct Stop {
  MpsTarget target;
  Milliseconds grace = 1s;
};

int stop(const Stop& options) {
  const mps::Daemon daemon = options.target.own_daemon();
  // Daemon::stop gives the daemon half of its deadline in which to quit, so the grace counts twice.
  const Deadline deadline(options.target.timeout + 2 * options.grace);
  const mps::Stopped stopped = daemon.stop(deadline, options.grace);
  const char* done = stopped == mps::Stopped::kQuit ? "Stopped the MPS daemon"
                     : stopped == mps::Stopped::kKilled
                         ? "Killed the MPS processes that did not quit"
                         : "No MPS daemon was running";
  remark(fmt::format("{} in {}.", done, daemon.site().pipe_directory));
  return 0;
}

void add_mps_stop_command(Parser& mps) {
  const auto options = std::make_shared<Stop>();
  Parser command = mps.subcommand("stop", "Stop the daemon and its servers");
  options->target.add_options(command, 10s);
  command.option(
      "--grace", "TIME", [options](auto& text) { options->grace = parse_duration(text); },
      "How long clients get to finish. Default: 1s");
  command.action([options] { return stop(*options); });
}

struct Set {
  MpsTarget target;
  MpsScope scope;
  std::optional<Compute> threads;
  std::optional<Bytes> memory;
  std::optional<mps::Priority> priority;
};

mps::Priority read_priority(const std::string& text) {
  for (const auto priority : {mps::Priority::kNormal, mps::Priority::kBelowNormal}) {
    if (text == name_of(priority) || text == std::to_string(static_cast<int>(priority))) {
      return priority;
    }
  }
  throw Error(Code::kInvalid, fmt::format("'{}' is not a priority", text),
              "write normal or below-normal");
}

int set(const Set& options) {
  const mps::Scope server = options.scope.server;
  if (!options.threads && !options.memory && !options.priority) {
    throw Error(Code::kInvalid, "there is nothing to set",
                "give --thread-percentage, --memory-limit or --priority");
  }
  if (options.priority && server) {
    throw Error(Code::kInvalid, "MPS keeps no priority for a single server",
                "leave out --server: the daemon's priority reaches every new client");
  }
  if (options.scope.device && !options.memory) {
    throw Error(Code::kInvalid, "only a memory limit can be set for one device",
                "leave out --device");
  }
  const mps::Daemon daemon = options.target.own_daemon();
  const Deadline deadline(options.target.timeout);
  // Asked first, so that a missing daemon is reported as that, and nothing is half done.
  const std::vector<mps::Server> servers = daemon.servers(deadline);
  if (options.memory) {
    for (const int device : options.scope.devices(daemon)) {
      daemon.set_memory_limit(server, device, *options.memory, deadline);
    }
  }
  if (options.threads) daemon.set_thread_percentage(server, *options.threads, deadline);
  if (options.priority) daemon.set_priority(*options.priority, deadline);

  remark("Set. It reaches new clients only: running ones keep what they have.");
  if (server || !(options.threads || options.memory)) return 0;
  for (const mps::Server& running : servers) {
    remark(
        fmt::format("Server {0} is running, and keeps its own limits: add --server {0} to change "
                    "them for its new clients.",
                    running.pid));
  }
  return 0;
}

void add_mps_set_command(Parser& mps) {
  const auto options = std::make_shared<Set>();
  Parser command = mps.subcommand("set", "Change the limits that new clients get");
  options->target.add_options(command, 10s);
  options->scope.add_options(command);
  command.option(
      "--thread-percentage", "PCT",
      [options](auto& text) { options->threads = parse_compute(text); },
      "The share of the SMs that each client may use");
  command.option(
      "--memory-limit", "SIZE", [options](auto& text) { options->memory = parse_size(text); },
      "The memory that each client may hold on each GPU");
  command.option(
      "--priority", "normal|below-normal",
      [options](auto& text) { options->priority = read_priority(text); },
      "A hint to the GPU's scheduler");
  command.action([options] { return set(*options); });
}

}  // namespace

void MpsTarget::add_options(Parser& command, Milliseconds default_timeout) {
  timeout = default_timeout;
  command.option("--pipe-dir", "DIR", pipe_directory,
                 "Default: CUDA_MPS_PIPE_DIRECTORY, or else a private one of yours");
  const auto take = [this](const std::string& text) {
    timeout = parse_duration(text);
    if (timeout < 100ms) {
      throw Error(Code::kInvalid, fmt::format("'{}' is too short", text), "allow 100ms or more");
    }
  };
  command.option("--timeout", "TIME", take,
                 "How long to wait for MPS. Default: " + format_duration(default_timeout));
}

mps::Daemon MpsTarget::daemon(const std::string& log_directory) const {
  return mps::Daemon(
      {pipe_directory ? *pipe_directory : mps::default_pipe_directory(), log_directory});
}

mps::Daemon MpsTarget::own_daemon(const std::string& log_directory) const {
  const auto is_the_agents = [] {
    const auto terms = enclosing_slice();
    return terms ? !terms->allows_own_mps() : slice_named_in(Environment::current()).has_value();
  };
  if (!pipe_directory && is_the_agents()) {
    throw Error(Code::kDenied, "inside a slice, MPS belongs to the agent and serves other jobs too",
                "use `gpuslice set` or `gpuslice stop`, or name another daemon with --pipe-dir");
  }
  return daemon(log_directory);
}

void MpsScope::add_options(Parser& command) {
  command.option(
      "--server", "PID", [this](auto& text) { server = read_number(text, 1, "a server's PID"); },
      "A running server's limits, and not the defaults that future servers copy");
  command.option(
      "--device", "N", [this](auto& text) { device = read_number(text, 0, "a device's number"); },
      "The memory limit of one GPU, as the daemon numbers them. Default: all");
}

std::vector<int> MpsScope::devices(const mps::Daemon& daemon) const {
  const auto running = daemon.instance();
  if (!running && device) return {*device};
  if (!running) {
    throw Error(Code::kNotFound, "the daemon's GPUs cannot be seen from here", "add --device");
  }
  // MPS would accept a device that it does not have, and drop the limit without a word.
  std::vector<int> all(gpus_of(*running).size());
  std::iota(all.begin(), all.end(), 0);
  if (!device) return all;
  if (*device < std::ssize(all)) return {*device};
  throw Error(
      Code::kNotFound,
      fmt::format("the daemon has no device {}: it numbers its {} from 0", *device, all.size()),
      "`gpuslice mps status` lists them");
}

void add_mps_command(Parser& program) {
  Parser mps = program.subcommand("mps", "Run an MPS daemon of your own, with no agent");
  add_mps_start_command(mps);
  add_mps_stop_command(mps);
  add_mps_status_command(mps);
  add_mps_get_command(mps);
  add_mps_set_command(mps);
}

}  // namespace gpuslice::cli
