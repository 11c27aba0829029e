// The state directory itself: one agent's hold on it, and the directories inside.
//
// Cleaners of /tmp, and tidy users, remove files under a running agent. So each part of the agent
// has a restore(), which puts back what it owns and costs little when nothing is missing.
#pragma once

#include "agent/serve/listener.h"
#include "protocol/state_directory.h"

namespace gpuslice {

struct AgentOptions {
  StateDirectory state;
  std::optional<std::string> config_file;
  bool on_demand = false;      // It exits when idle, and makes way for any other.
  bool for_all_users = false;  // a system agent
  std::size_t descriptors = 0;
};

// One agent serves a directory, and holds this lock on it. Empty if another does. A lock on a
// directory also keeps systemd from sweeping it out of /tmp.
Fd try_to_lock(const StateDirectory& state);

// A lock goes with its directory, so a new agent could start beside one whose directory has just
// been removed, and grant the same memory again. This has such an agent restore its files and its
// lock first. False if there is one, and it does not answer.
bool knock(const StateDirectory& state, Deadline deadline);

class StateFiles {
 public:
  // `lock` is from try_to_lock(). `on_knock` should restore everything.
  StateFiles(const AgentOptions& options, Fd lock, Loop& loop, Callback on_knock);

  bool has_its_directory() const;
  // Throws Error(kExists) if another agent is serving there now.
  void restore();
  void prove_writable() const;  // Throws if a record could not be stored, as on a full disk.

 private:
  void lock_again();

  const AgentOptions& options_;
  Fd lock_;
  std::optional<Listener> knocks_;
};

}  // namespace gpuslice
