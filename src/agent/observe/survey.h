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
  // What an integrated GPU leaves to the host. Nothing is an eighth.
  void set_host_reserve(std::optional<Bytes> reserve) { host_reserve_ = reserve; }

  // The last survey's figures, with the slices and enforcers as they are now.
  std::vector<GpuState> gpu_states() const;
  // Those in memory that several devices share are listed for the first.
  std::vector<ProgramStatus> unmanaged(const Device& device) const;
  std::optional<Bytes> left_to_host(const Device& device) const;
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

  // One device's MPS server.
  struct Server {
    Footprint footprint;
    std::optional<Bytes> listed;  // NVML's figure for it, in this survey
    std::optional<Bytes> memory;  // what one has been found to cost
  };

  // About one GPU's memory, or one GPU instance's, which is surveyed once for all that share it.
  struct Findings {
    UnlistedProcesses unlisted;
    Residue residue;
    Bytes unmanaged_memory = 0;
    std::vector<ProgramStatus> unmanaged;
    std::vector<const MonitoredGpu*> devices;
    std::map<GpuUuid, Server> servers;
    bool foreign_mps = false;
    std::map<pid_t, std::optional<Moment>> unclaimed_since;  // for each process that NVML lists

    // From the first half of a survey, for the second.
    nvidia::Reading reading;
    Unclaimed unclaimed;
    Credit credit;
    bool in_flux = false;  // An enforcer's processes are coming or going.

    bool has_answered() const { return std::ranges::all_of(devices, &MonitoredGpu::has_answered); }
    std::optional<std::size_t> position_in(const RunningSlice& running) const;
  };

  void match_ledgers();
  nvidia::Reading reading_of(const Findings& findings) const;
  void match_ledgers_on(Findings& findings);
  Credit credit_ledgers(Findings& findings);
  void account_for_the_rest();
  void account_for_the_rest_on(Findings& findings);
  void put_down_to_its_owner(const UnlistedProcess& unlisted, Findings& findings, Bytes memory);

  Loop& loop_;
  Awaited& awaited_;
  MonitoredGpus& gpus_;
  RunningSlices& slices_;
  const Enforcer& enforcer_;
  const Drains& drains_;
  UserNames& names_;
  Callback on_exit_;
  std::optional<Bytes> host_reserve_;
  std::map<std::string, Findings> findings_;  // by Device::memory_name()
};

}  // namespace gpuslice
