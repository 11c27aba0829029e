#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <csignal>
#include <cstring>

#include "agent/agent.h"
#include "agent/asio_loop.h"
#include "agent/enforce/cgroup/driver_cap.h"
#include "agent/enforce/mps/pool.h"
#include "agent/enforce/quota.h"
#include "agent/observe/nvml_source.h"
#include "agent/observe/probe.h"
#include "base/cold_start.h"
#include "base/files.h"
#include "base/text.h"
#include "client/client.h"
#include "protocol/json.h"
#include "ui/parser.h"

namespace gpuslice {
namespace {

std::size_t raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 65536));
  setrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

// A client whose request is queued starts another agent as soon as its own has retired, and that
// one would often get the directory first. Clients start none while this lock is held.
Fd hold_start_lock(const StateDirectory& state) {
  Fd lock = open_file(state.start_lock(), O_RDWR | O_CREAT);
  Deadline(5s).ask_until([&] { return flock(lock.get(), LOCK_EX | LOCK_NB) == 0; });
  return lock;
}

// Empty if an agent that is wanted only on demand finds another one serving.
Fd lock_directory(const StateDirectory& state, bool on_demand) {
  Fd directory;
  Fd start_lock;
  bool served = false;
  const bool settled =
      state.knock(geteuid(), Deadline(15s)) && Deadline(25s + kColdStart).ask_until([&] {
        directory = try_to_lock(state);
        if (directory) return true;
        if (!connect_to(state.socket(), Deadline(1s))) return false;  // It is on its way in or out.
        served = on_demand;
        if (!on_demand && !start_lock) start_lock = hold_start_lock(state);
        try {
          if (!on_demand) Client(state, StartAgent::kNever).retire();
        } catch (const Error& error) {
          if (error.code() != Code::kUnavailable) throw;
        }
        return served;
      });
  if (!settled) {
    throw Error(Code::kTimeout,
                fmt::format("another agent holds {} and does not answer", state.path()),
                "stop that one first");
  }
  return directory;
}

// The client that started us waits for this on our stdin.
void tell_starter(const protocol::Reply& reply) {
  const std::string line = protocol::encode(reply);
  [[maybe_unused]] const ssize_t ignored = write(STDIN_FILENO, line.data(), line.size());
}

// What sd_notify(3) does. The name is a path, or an abstract one after '@'.
void tell_systemd_we_are_ready() {
  const auto name = variable("NOTIFY_SOCKET");
  if (!name) return;
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name->copy(address.sun_path, sizeof address.sun_path);
  if (name->starts_with('@')) address.sun_path[0] = '\0';
  constexpr std::string_view kReady = "READY=1";
  const Fd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!sender) return;
  sendto(sender.get(), kReady.data(), kReady.size(), 0, reinterpret_cast<sockaddr*>(&address),
         offsetof(sockaddr_un, sun_path) + length);
}

// The caller's taskset and nice are for its job, not for an MPS server that outlasts it.
void shed_starters_scheduling() {
  cpu_set_t all;
  std::memset(&all, 0xff, sizeof all);
  sched_setaffinity(0, sizeof all, &all);
  if (getpriority(PRIO_PROCESS, 0) > 0) setpriority(PRIO_PROCESS, 0, 0);  // if we are allowed to
}

// An agent that root's command starts while the system agent is down stands in for it, so that the
// other users are still served, under the same limits.
AgentOptions choose_options(const std::optional<std::string>& config_file, bool on_demand) {
  const bool is_system = geteuid() == 0 && !on_demand;
  const bool is_personal = !is_system && !variable(StateDirectory::kVariable);
  AgentOptions options{is_personal ? StateDirectory::personal() : StateDirectory::for_system(),
                       config_file, on_demand, is_system, raise_descriptor_limit()};
  options.state.claim();
  options.lasting_directory = options.state.lasting_directory();
  if (const auto marker = on_demand ? read_file(options.state.system_marker()) : std::nullopt) {
    options.for_all_users = geteuid() == 0;
    if (!marker->empty()) options.config_file = marker;
  }
  return options;
}

[[noreturn]] void serve(const std::optional<std::string>& config_file, bool on_demand) {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGHUP, SIG_IGN);   // until there is a configuration to reload
  std::signal(SIGCHLD, SIG_DFL);  // Ignored, it would hide our children's exit statuses.
  umask(022);
  if (on_demand) shed_starters_scheduling();
  const AgentOptions options = choose_options(config_file, on_demand);
  if (config_file) load_config(*config_file);  // A bad file must not unseat a working agent.
  Fd lock = lock_directory(options.state, on_demand);
  if (!lock) {
    tell_starter(protocol::Done{});
    _exit(0);
  }

  // Never destroyed: a thread that uses them may be stuck in the driver for good.
  static AsioLoop& loop = *new AsioLoop;
  static NvmlSource& devices = *new NvmlSource(loop);
  devices.discover();
  static Agent& agent = *new Agent(options, std::move(lock), loop, devices, [](const Node& node) {
    Enforcers::List all;
    all.push_back(std::make_unique<QuotaEnforcer>(node));
    const auto handle_of = [](const GpuUuid& gpu) { return devices.handle_of(gpu); };
    all.push_back(std::make_unique<MpsPool>(node, DaemonSteps{handle_of}));
    all.push_back(std::make_unique<DriverCapEnforcer>(node, handle_of));
    return all;
  });
  [[maybe_unused]] const std::array signals{
      loop.on_signal(SIGHUP, [] { agent.reload(); }),
      loop.on_signal(SIGINT, [] { agent.shut_down(Agent::Exit::kForGood); }),
      loop.on_signal(SIGTERM, [] { agent.shut_down(Agent::Exit::kForGood); }),
      loop.on_signal(SIGUSR2, [] { agent.shut_down(Agent::Exit::kToRestart); })};
  on_demand ? tell_starter(protocol::Done{}) : tell_systemd_we_are_ready();
  loop.run();
  _exit(0);
}

}  // namespace
}  // namespace gpuslice

int main(int argc, char** argv) {
  using namespace gpuslice;
  std::optional<std::string> config_file;
  bool on_demand = false;
  bool contexts = false;
  bool sizes = false;
  return cli::run_program(
      "gpusliced", "The gpuslice agent. As root it serves every user. It stays in the foreground.",
      argc, argv, [&](cli::Parser& program) {
        program.option("--config", "FILE", config_file,
                       "YAML; reloaded when it changes, and on SIGHUP");
        program.flag("--on-demand", on_demand, "");
        program.action([&]() -> int {
          const Failure failure = failure_of([&] { serve(config_file, on_demand); });
          if (on_demand) tell_starter(protocol::Failure::from(*failure));
          std::fprintf(stderr, "gpusliced: %s\n", printable(failure->what()).c_str());
          _exit(1);  // not by return: the driver's own exit handlers may hang
        });
        cli::Parser probe = program.subcommand("probe", "");
        probe.flag("--contexts", contexts, "");
        probe.flag("--sizes", sizes, "");
        probe.action([&] { return probe_main(contexts, sizes); });
      });
}
