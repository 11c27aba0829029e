// Whose is the memory on each GPU? The survey sets NVML's figures against the ledgers.
#pragma once

#include <future>
#include <map>

#include "agent/enforce/mps/pool.h"
#include "agent/lifecycle/running_slices.h"
#include "agent/observe/monitored_gpu.h"
#include "policy/residue.h"
#include "protocol/status.h"

namespace gpuslice {

class Survey {
 public:
  // `on_exit` is called when a program outside gpuslice ends, and so may have made room.
  Survey(EventLoop& loop, MonitoredGpus& gpus, RunningSlices& jobs, const MpsPool& mps,
         EventLoop::Callback on_exit);

  // Reads every GPU and ledger, and updates each job's occupancy and escapes.
  void take(bool with_utilization = false);
  void expect_release(const GpuUuid& gpu);

  // The last survey's figures, with the jobs and MPS daemons as they are now.
  std::vector<GpuState> gpu_states() const;
  const std::vector<ProgramStatus>& unmanaged(const GpuUuid& gpu) const {
    return findings_.at(gpu).unmanaged;
  }
  bool is_settled() const;

 private:
  struct Particulars {
    Environment environment;
    std::optional<uid_t> uid;
    std::vector<std::string> command;
  };

  // A live process on a GPU that no ledger lists.
  struct UnlistedProcess {
    Process process;
    Clock::time_point first_seen;
    std::future<Particulars> reading;
    Fd handle;
    Watch exit;
    uid_t uid = 0;
    std::string command;  // empty until the reading has succeeded
    std::optional<SliceId> job;
  };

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
  };

  struct Findings {
    Residue residue;
    Bytes unmanaged_memory = 0;
    std::vector<ProgramStatus> unmanaged;
    std::optional<Bytes> mps_memory;
    bool foreign_mps = false;
    std::map<pid_t, Clock::time_point> listed_since;
    std::map<pid_t, UnlistedProcess> unlisted;
  };

  static std::future<Particulars> read_particulars(const Process& process);
  Credit credit_ledgers(const GpuUuid& gpu, Unclaimed& unclaimed);
  bool runs_mps_server(const MonitoredGpu& gpu) const;
  void account_for(const MonitoredGpu& gpu);
  UnlistedProcess* identify(pid_t pid, Findings& findings, bool may_add);
  RunningSlice* job_of(const UnlistedProcess& unlisted, const Environment& environment);

  EventLoop& loop_;
  MonitoredGpus& gpus_;
  RunningSlices& jobs_;
  const MpsPool& mps_;
  EventLoop::Callback on_exit_;
  std::map<GpuUuid, Findings> findings_;
};

}  // namespace gpuslice
