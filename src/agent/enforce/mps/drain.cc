#include "agent/enforce/mps/drain.h"

#include <atomic>
#include <csignal>
#include <map>
#include <mutex>

namespace gpuslice {
namespace {

constexpr Milliseconds kTerminateTimeout = 3s;  // It normally takes some 30 ms.
constexpr Milliseconds kTurnTimeout = 2min;     // A GPU has up to 60 clients.

// The stops that need one daemon. It hears one caller at a time, so they go one after another, and
// none spends its time with MPS on waiting for the rest.
struct Line {
  std::mutex turn;
  std::atomic<Clock::time_point> last_failure;

  static Line& of(const mps::Daemon& daemon) {
    static std::mutex mutex;
    static std::map<std::string, Line> lines;
    const std::lock_guard lock(mutex);
    return lines[daemon.site().pipe_directory];
  }
};

class Terminator {
 public:
  Terminator(const mps::Daemon& daemon, std::string name)
      : daemon_(daemon), name_(std::move(name)) {}

  void operator()(const std::function<const std::set<Process>&()>& find_members, int signal) {
    if (!daemon_) return void(find_members());
    const Clock::time_point arrived = Clock::now();
    Line& line = Line::of(*daemon_);
    std::unique_lock turn(line.turn, std::defer_lock);
    Deadline(kTurnTimeout).ask_until([&] { return turn.try_lock(); });
    const std::set<Process>& members = find_members();
    if (line.last_failure.load() > arrived) return give_up("it has just failed another stop");
    try {
      for (const mps::Server& server : daemon_->servers(Deadline(kTerminateTimeout))) {
        for (const Process& process : members) {
          const bool is_client =
              std::count(server.clients.begin(), server.clients.end(), process.pid) > 0;
          if (is_client && (signal == SIGKILL || !process.survives(signal))) {
            terminate(server.pid, process.pid);
          }
        }
      }
    } catch (const Error& error) {
      line.last_failure = Clock::now();
      give_up(error.cause());
    }
  }

 private:
  void terminate(pid_t server, pid_t client) {
    if (!daemon_ || !done_.insert(client).second) return;
    const auto result = daemon_->terminate_client(server, client, Deadline(kTerminateTimeout));
    if (result == mps::Termination::kHung) throw Error(Code::kTimeout, "terminate_client hangs");
    if (result == mps::Termination::kRefused) {
      log("{}: MPS refused to terminate client {}", name_, client);
    }
  }

  void give_up(const std::string& cause) {
    log("{}: stopping it without MPS's help: {}", name_, cause);
    daemon_.reset();  // The health check deals with the daemon.
  }

  std::optional<mps::Daemon> daemon_;
  std::string name_;
  std::set<pid_t> done_;
};

}  // namespace

Drain drain_through(const mps::Daemon& daemon, const std::string& slice_name) {
  return Terminator(daemon, slice_name);
}

}  // namespace gpuslice
