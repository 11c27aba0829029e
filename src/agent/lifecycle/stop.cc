#include "agent/lifecycle/stop.h"

#include <atomic>
#include <csignal>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "ledger/terms.h"
#include "mps/members.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kTerminatePatience = 3s;  // It normally takes some 30 ms.
constexpr Milliseconds kTurnPatience = 2min;     // A GPU has up to 60 clients.
constexpr Milliseconds kTimeToDie = 10s;

// Every process, read once for all the stops that ask at about the same time. If each read /proc
// for itself, stopping a batch would cost the square of its size.
class Census {
 public:
  // One that began after the call.
  static std::shared_ptr<Census> take() {
    static std::mutex mutex;
    static std::shared_ptr<Census> latest;
    const Clock::time_point asked = Clock::now();
    const std::lock_guard lock(mutex);
    if (!latest || latest->began_ <= asked) latest = std::make_shared<Census>();
    return latest;
  }

  const std::vector<ProcessEntry>& table() const { return table_; }

  // An orphan is known by its environment. Anybody can set that, so it must also be the owner's.
  bool is_marked_as_in(std::size_t row, const Slice& slice) {
    const Process& process = table_[row].process;
    if (slice.leader && process.start_time < slice.leader->start_time) return false;
    // Only when needed: the read waits for a lock that a process stuck in the driver can hold.
    Mark& mark = marks_[row];
    const std::lock_guard lock(mark.mutex);
    if (!mark.slice) mark.slice = process.environment().get(ledger::kSliceVariable).value_or("");
    return mark.slice == slice.directory && process.uid() == slice.uid;
  }

 private:
  struct Mark {
    std::mutex mutex;
    std::optional<std::string> slice;
  };

  const Clock::time_point began_ = Clock::now();
  const std::vector<ProcessEntry> table_ = all_processes();
  std::vector<Mark> marks_ = std::vector<Mark>(table_.size());
};

// Adds to `members` the processes that are provably the job's, and removes those that have ended.
void gather(const StopOrder& order, std::set<Process>& members) {
  const Slice& slice = order.slice;
  if (order.whole_job) {
    const std::shared_ptr<Census> census = Census::take();
    const std::vector<ProcessEntry>& table = census->table();
    for (std::size_t row = 0; row < table.size(); ++row) {
      if (census->is_marked_as_in(row, slice)) members.insert(table[row].process);
    }
    for (const Process& root : std::set(members)) {
      for (const Process& process : descendants(root, table)) members.insert(process);
    }
  }
  // A user's job may have started a setuid program, which that user has no right to signal. And an
  // agent that the job started could be its child, if the job is a reaper.
  std::erase_if(members, [&](const Process& process) {
    const auto uid = process.uid();
    return !uid || (slice.uid != 0 && uid != slice.uid) || process.pid == getpid();
  });
}

// The stops that need one daemon. It hears one caller at a time, so they go one after another, and
// none spends its patience with MPS on waiting for the rest.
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
  explicit Terminator(const StopOrder& order) : order_(order), daemon_(order.daemon) {}

  // Brings `members` up to date, and ends the GPU work of each MPS client that the signal would
  // kill.
  void before_signal(std::set<Process>& members, int signal) {
    if (!daemon_) return gather(order_, members);
    const Clock::time_point arrived = Clock::now();
    Line& line = Line::of(*daemon_);
    std::unique_lock turn(line.turn, std::defer_lock);
    Deadline(kTurnPatience).ask_until([&] { return turn.try_lock(); });
    gather(order_, members);
    if (line.last_failure.load() > arrived) return give_up("it has just failed another stop");
    try {
      for (const mps::Server& server : daemon_->servers(Deadline(kTerminatePatience))) {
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
    const auto result = daemon_->terminate_client(server, client, Deadline(kTerminatePatience));
    if (result == mps::Termination::kHung) throw Error(Code::kTimeout, "terminate_client hangs");
    if (result == mps::Termination::kRefused) {
      log("{}: MPS refused to terminate client {}", order_.slice.name, client);
    }
  }

  void give_up(const std::string& cause) {
    log("{}: stopping it without MPS's help: {}", order_.slice.name, cause);
    daemon_.reset();  // The health check deals with the daemon.
  }

  const StopOrder& order_;
  std::optional<mps::Daemon> daemon_;
  std::set<pid_t> done_;
};

bool wait_for_all(const std::set<Process>& members, Deadline deadline) {
  return std::all_of(members.begin(), members.end(),
                     [&](const Process& process) { return process.wait_until_gone(deadline); });
}

}  // namespace

bool stop_processes(const StopOrder& order) {
  std::set<Process> members(order.known.begin(), order.known.end());
  Terminator terminator(order);
  // All of them first, since a launcher passes the signal on to its workers.
  terminator.before_signal(members, SIGTERM);
  for (const Process& process : members) {
    process.signal(SIGTERM);
    process.signal(SIGCONT);
  }
  // A handler may start processes of its own to clean up; they get what is left of the grace.
  for (const Deadline grace(order.grace); !members.empty() && !grace.passed();) {
    wait_for_all(members, grace);
    gather(order, members);
  }

  const bool must_kill = !members.empty();
  for (std::optional<Deadline> limit; !members.empty(); gather(order, members)) {
    if (limit && limit->passed()) {
      throw Error(Code::kTimeout,
                  fmt::format("process {} of {} is still there after SIGKILL", members.begin()->pid,
                              order.slice.name),
                  "it is probably stuck in the driver; its slice is kept until it goes");
    }
    terminator.before_signal(members, SIGKILL);
    for (const Process& process : members) process.signal(SIGKILL);
    if (!limit) limit.emplace(kTimeToDie);
    wait_for_all(members, *limit);
  }
  return must_kill;
}

void stop_own_mps(const Slice& ended, const std::vector<Process>& known_servers) {
  StopOrder order{.slice = ended, .known = known_servers, .whole_job = false, .grace = 2s};
  std::vector<Process> rest;
  for (const Process& server : known_servers) {
    if (const auto parent = parent_of(server); parent && mps::runs_mps(*parent)) {
      rest.push_back(*parent);
    }
  }
  // Servers first: they hold the GPU, and a daemon removes the shared memory of one that exits.
  stop_processes(order);
  const std::shared_ptr<Census> census = Census::take();
  for (std::size_t row = 0; row < census->table().size(); ++row) {
    const Process& process = census->table()[row].process;
    if (mps::runs_mps(process) && census->is_marked_as_in(row, ended)) rest.push_back(process);
  }
  if (rest.empty()) return;
  log("{}: stopping the MPS daemon that it left running", ended.name);
  order.known = std::move(rest);
  stop_processes(order);
}

}  // namespace gpuslice
