// Live processes on one GPU that no ledger lists: who they are, and whose.
#pragma once

#include <map>

#include "agent/lifecycle/running_slices.h"
#include "agent/observe/users.h"

namespace gpuslice {

struct UnlistedProcess {
  Process process;
  Moment first_seen;
  uid_t uid = 0;
  std::string command;
  std::optional<SliceId> slice;
  bool has_lost_the_library = false;
};

class UnlistedProcesses {
 public:
  // `on_exit` is called when one ends, and so may have made room.
  UnlistedProcesses(Loop& loop, Awaited& awaited, RunningSlices& slices, UserNames& names,
                    Callback on_exit);

  // Forgets all but these. With `may_add` it sets about identifying the new ones, and the round
  // waits a moment for that.
  void keep_only(const std::vector<pid_t>& pids, bool may_add);
  // Null for a process that we cannot see, that is dying, or that is stuck.
  const UnlistedProcess* find(pid_t pid) const;

 private:
  struct Entry {
    UnlistedProcess found;  // Its command is empty until it has been identified.
    std::optional<ExitWatch> exit;
  };

  void identify(const Process& process);

  Loop& loop_;
  Awaited& awaited_;
  RunningSlices& slices_;
  UserNames& names_;
  Callback on_exit_;
  std::map<pid_t, Entry> entries_;
};

}  // namespace gpuslice
