// Whose is the memory on each GPU? The survey sets NVML's figures against the ledgers.
#pragma once

#include <map>

#include "agent/enforce/enforcer.h"
#include "agent/observe/drains.h"
#include "agent/observe/monitored_gpu.h"
#include "agent/observe/unlisted.h"
#include "policy/residue.h"
#include "protocol/status.h"

namespace gpuslice {

class Survey {
 public:
  // `on_exit` is called when a program outside gpuslice ends, and so may have made room.
  Survey(Loop& loop, Awaited& awaited, MonitoredGpus& gpus, RunningSlices& slices,
         const Enforcer& enforcer, const Drains& drains, UserNames& names, Callback on_exit);

  // Reads every GPU and ledger, and updates each slice's occupancy and escapes. No slice may be
  // added or freed until `done`. After a failure, the figures are not to be acted on.
  void take(bool with_utilization, Completion done);
  void expect_release(const GpuUuid& gpu);

  // The last survey's figures, with the slices and enforcers as they are now.
  std::vector<GpuState> gpu_states() const;
  const std::vector<ProgramStatus>& unmanaged(const GpuUuid& gpu) const {
    return findings_.at(gpu).unmanaged;
  }
  bool is_settled() const;

 private:
  // What NVML lists on a GPU, less what has been put down to somebody.
  using Unclaimed = std::map<pid_t, nvidia::GpuProcess>;

  // The memory of the ledgers' processes.
  struct Credit {
    Bytes listed = 0;    // by NVML
    Bytes unlisted = 0;  // by the ledgers, for those that NVML has no figure for
    Bytes nameless = 0;  // the part of that whose processes NVML lists under no PID that we know
    int nameless_count = 0;
    Bytes managed = 0;    // charged beyond NVML's figures, and so perhaps on the GPU
    Bytes uncharged = 0;  // what those with no figure may hold without knowing it
    Bytes fresh = 0;      // the part of the last three that is too new to be surely on the GPU
  };

  struct Findings {
    UnlistedProcesses unlisted;
    Residue residue;
    Bytes unmanaged_memory = 0;
    std::vector<ProgramStatus> unmanaged;
    std::optional<Bytes> mps_memory;
    bool foreign_mps = false;
    std::map<pid_t, std::optional<Moment>> unclaimed_since;  // for each process that NVML lists

    // From the first half of a survey, for the second.
    Unclaimed unclaimed;
    Credit credit;
    Footprint footprint;
    std::optional<Bytes> server;  // NVML's figure for it
  };

  void match_ledgers();
  void match_ledgers_on(const MonitoredGpu& gpu);
  Credit credit_ledgers(const GpuUuid& gpu, Unclaimed& unclaimed);
  void account_for_the_rest();
  void account_for_the_rest_on(const MonitoredGpu& gpu);
  void put_down_to_its_owner(const UnlistedProcess& unlisted, const GpuUuid& gpu, Bytes memory);

  Loop& loop_;
  Awaited& awaited_;
  MonitoredGpus& gpus_;
  RunningSlices& slices_;
  const Enforcer& enforcer_;
  const Drains& drains_;
  UserNames& names_;
  Callback on_exit_;
  std::map<GpuUuid, Findings> findings_;
};

}  // namespace gpuslice
