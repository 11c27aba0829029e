// The state directory itself: one agent's hold on it, and the directories inside.
//
// Cleaners of /tmp, and tidy users, remove files under a running agent. So each part of the agent
// has a restore(), which puts back what it owns and costs little when nothing is missing.
#pragma once

#include <map>

#include "agent/observe/host_memory.h"
#include "agent/serve/listener.h"
#include "protocol/state_directory.h"

namespace gpuslice {

struct AgentOptions {
  StateDirectory state;
  std::optional<std::string> config_file;
  bool on_demand = false;      // It exits when idle, and makes way for any other.
  bool for_all_users = false;  // a system agent
  std::size_t descriptors = 0;
  MeasureHost measure_host = [](const auto& processes) { return host_room_for(processes); };
  std::string lasting_directory = state.path();
  bool keeps_accounts = true;  // The rig's histories would spend their time waiting for the disk.
};

// One agent serves a directory, and holds this lock on it. Empty if another does. A lock on a
// directory also keeps systemd from sweeping it out of /tmp.
Fd try_to_lock(const StateDirectory& state);

class StateFiles {
 public:
  // `lock` is from try_to_lock(). `on_knock` should restore everything: see StateDirectory::door.
  StateFiles(const AgentOptions& options, Fd lock, Loop& loop, Callback on_knock);

  bool has_its_directory() const;
  // Throws Error(kExists) if another agent is serving there now.
  void restore();
  void prove_writable() const;  // Throws if a record could not be stored, as on a full disk.

 private:
  void lock_again();
  void restore_library_links();

  const AgentOptions& options_;
  Fd lock_;
  std::map<std::string, std::string> library_links_;  // to their targets
  std::optional<Listener> knocks_;
};

}  // namespace gpuslice
