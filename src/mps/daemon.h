// One MPS control daemon, known by its pipe directory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/process.h"
#include "base/units.h"
#include "mps/logs.h"
#include "mps/replies.h"
#include "mps/site.h"

namespace gpuslice::mps {

struct Launch {
  std::vector<std::string> gpus;  // UUIDs, in the order that clients number them; none means all
  bool multi_user = false;        // one root server for every user; needs root
};

// A running daemon, as it was started, by us or by anybody.
struct Instance {
  Process process;
  Launch launch;  // Somebody else may have named the GPUs by ordinal, or by a UUID's prefix.
  std::string log_directory;
};

enum class Started {
  kFresh,
  kReused,    // One was answering. It is left as it is: compare instance() with what was wanted.
  kReplaced,  // A hung daemon, or the servers of a dead one, had to go first.
};

enum class Stopped { kWasNotRunning, kQuit, kKilled };

// A setting of one server, by its PID, or the default that future servers copy.
using Scope = std::optional<pid_t>;
inline constexpr Scope kDefault = std::nullopt;

// Throws Error(kInvalid) if MPS could not make its sockets in a directory with so long a path.
void check_pipe_length(const std::string& pipe_directory);

// A handle that owns nothing: the daemon outlives it. Calls block, and may come from any thread of
// any process; they take turns under a lock that dies with its holder. Unless it says otherwise, a
// call that talks to the daemon throws Error with
//   kMps          no control program, no daemon, or a rejected command
//   kTimeout      a daemon that does not reply
//   kUnavailable  a daemon that another program's front end keeps busy, or that is starting a
//   server kNotFound     no such server kSystem       a control program that cannot be run
// Only a process that is proven to belong to the pipe directory is ever signalled.
class Daemon {
 public:
  explicit Daemon(Site site);
  const Site& site() const { return site_; }

  // Throws kInvalid if the pipe path is too long or no directory, and kDenied if it is not ours to
  // use. It changes nothing, and every call that talks to the daemon begins with it.
  void check_path() const;

  // Returns once a daemon answers. One that is silent for a third of the time (5 s at most) counts
  // as hung, unless it is starting a server. A failure quotes MPS's own words, and leaves nothing
  // of the attempt running.
  Started start(const Launch& launch, Deadline deadline) const;

  // Tells the daemon to quit, giving its clients `grace` to leave, then kills what remains of it.
  // What was killed gets 5 s to go even past the deadline; if it stays, that is Error(kGpuFault).
  // It needs neither the control program nor the lock. Clients are not signalled.
  Stopped stop(Deadline deadline, Milliseconds grace = 1s) const;

  Presence presence(Deadline deadline) const;  // never throws

  // These three ask the kernel and not the daemon, so they also find one that is hung, and servers
  // whose daemon has died. They see nothing in another PID namespace.
  std::optional<Instance> instance() const;
  std::vector<Process> server_processes() const;
  // It has a server that is young enough to be making a cold start, and is not logged as ready.
  bool is_starting_server() const;

  // Whether the socket at which clients call is known to be gone. Its daemon may still be there.
  bool has_lost_socket() const;

  // One run of the control program, and two more for each server.
  std::vector<Server> servers(Deadline deadline) const;

  // Returns the server once it is past initialising; one that was there will do. It is for `uid`,
  // or else for the daemon's user. Gives up as soon as the server is seen to fail.
  Server start_server(Deadline deadline, std::optional<uid_t> uid = std::nullopt) const;

  // Ends a client's GPU work, so that a signal to it cannot harm its neighbours. `client` is a PID
  // as the daemon sees it. A hang is a result and not an exception.
  Termination terminate_client(pid_t server, pid_t client, Deadline deadline) const;

  // Settings reach new clients only. Each is read back after it is set. `device` is an ordinal in
  // the daemon's own numbering. MPS keeps no priority for a single server.
  Compute thread_percentage(Scope scope, Deadline deadline) const;
  void set_thread_percentage(Scope scope, Compute percentage, Deadline deadline) const;
  std::optional<MemoryLimit> memory_limit(Scope scope, int device, Deadline deadline) const;
  void set_memory_limit(Scope scope, int device, Bytes limit, Deadline deadline) const;
  Priority priority(Deadline deadline) const;
  void set_priority(Priority priority, Deadline deadline) const;

  // What MPS has logged since an earlier report's `end`. Neither throws.
  LogReport read_logs(LogPosition since = {}) const;
  // Whether the log at its site shows a command to change a setting or to leave. It never waits.
  bool was_told_anything(LogPosition since) const;
  // MPS logs every command, so whoever polls it should call this now and then. It frees the space
  // of all but the last MiB of each log.
  void trim_logs() const;

 private:
  Site site_;
};

}  // namespace gpuslice::mps
