// The slow work behind the driver's cap. It runs in the background, shares nothing with the loop,
// and throws as Cgroups does.
#pragma once

#include <set>

#include "agent/loop.h"
#include "base/error.h"
#include "nvidia/nvml.h"
#include "slices/slice.h"

namespace gpuslice {

struct FoundCgroup {
  CappedCgroup cgroup;
  std::string place;    // that one, or the one that the job would leave for it
  Failure earlier_cap;  // on `place`
};

// Where the slice's cap would go. It changes nothing, and needs no grants.
FoundCgroup find_cgroup(const Slice& slice, pid_t caller, const std::vector<nvidia::Gpu>& gpus);

// Throws if the process is in the cgroup of one of these slices whose job is still running.
void require_outside(pid_t pid, const std::vector<Slice>& capped);

// Brings one cgroup to its limits. With none left, a cgroup that was made for a job goes too.
struct CapStep {
  CappedCgroup cgroup;
  bool is_awaited = false;  // If not, a cgroup that has gone, as a pod's does first, needs no cap.
  std::vector<std::pair<nvidia::Gpu, std::optional<Bytes>>> limits;
  std::vector<Process> newcomers;  // to be moved in
  std::vector<Process> leaders;    // that should be there
  std::set<SliceId> running;       // with newcomers, all of the agent's slices

  void operator()() const;
};

}  // namespace gpuslice
