// A granted slice: its record, its files, and what its processes were last seen to do.
#pragma once

#include <functional>
#include <vector>

#include "agent/event_loop.h"

#include "ledger/agent_side.h"
#include "protocol/state_directory.h"
#include "slices/slice.h"

namespace gpuslice {

// A process of the job that is on a GPU without the quota library.
struct Escape {
  Process process;
  GpuUuid gpu;
  Bytes memory = 0;
  bool confirmed = false;  // It has lasted too long to be a process on its way out.
};

// What the survey found on one of the job's GPUs.
struct Occupancy {
  Bytes used = 0;  // by the ledger, and by escapes
  Bytes held = 0;  // by NVML, as far as it can tell whose processes are whose
  Bytes peak = 0;
  std::optional<Compute> compute_used;
};

class RunningSlice {
 public:
  enum class Origin { kNew, kAdopted };

  // `on_exit` is called when a process ends that may have been the job's last.
  RunningSlice(Slice slice, Origin origin, const StateDirectory& state, EventLoop& loop,
               EventLoop::Callback on_exit);
  RunningSlice(const RunningSlice&) = delete;
  RunningSlice& operator=(const RunningSlice&) = delete;

  const Slice& slice() const { return slice_; }
  // Stores a changed record, and puts its limits in force.
  void amend(const std::function<void(Slice&)>& change);
  void note_incident(const std::string& incident);

  void read_ledger();
  const ledger::Usage& usage() const { return usage_; }
  const std::vector<ledger::ProcessUsage>& attached() const { return attached_; }
  std::optional<std::size_t> position_of(const GpuUuid& gpu) const;

  // The job writes its own ledger, so a charge is believed only up to what it has ever been
  // granted.
  Bytes believable(std::size_t position) const { return believable_[position]; }
  // What is really in use, which can be over the limit after a shrink or an escape.
  Bytes holding(std::size_t position) const {
    const Occupancy& found = occupancy[position];
    return std::max(found.held, std::min(found.used, believable(position)));
  }

  // What must not be granted to others: its limits, or what it has beyond them.
  Bytes memory_held(std::size_t position) const {
    return std::max(slice_.grants[position].memory, holding(position));
  }
  Compute compute_held() const;

  // Whether it could have started an MPS daemon for itself, even if it has been shrunk since.
  bool may_have_own_mps() const { return may_have_own_mps_; }
  // NVIDIA's server never goes through the quota library, so a survey takes it for an escape. This
  // moves it to `own_mps_servers`. Its memory stays counted as the job's.
  void claim_own_mps_servers();

  // Its leader, and its processes that are known to use a GPU.
  std::vector<Process> known_processes() const;
  bool has_ended() const { return leader_ended_ || slice_.released; }
  // If the job has ended and none of its processes holds a GPU, shuts out any that come later.
  [[nodiscard]] bool try_to_close();
  void remove_files();

  std::vector<Occupancy> occupancy;  // in the order of the grants
  std::vector<Escape> escapes;
  std::vector<Process> own_mps_servers;

  std::uint32_t mps_failures_seen = 0;
  std::vector<EventLoop::Callback> when_freed;

 private:
  struct ExitWatch {
    Fd handle;
    Watch watch;
  };

  void create_files();
  void open_files();
  void serve_pids();
  void save() const;
  std::string record_path() const;
  ledger::Terms terms() const;
  void watch_exit(const Process& process);
  void measure_compute();

  Slice slice_;
  const bool may_have_own_mps_ = slice_.is_unshared() && slice_.mode == Mode::kIsolated;
  const StateDirectory& state_;
  EventLoop& loop_;
  EventLoop::Callback on_exit_;
  Fd ledger_;
  Fd pid_listener_;
  Watch pid_requests_;
  std::optional<ExitWatch> exit_watch_;
  bool leader_ended_ = false;

  ledger::Usage usage_{.intact = true};
  std::vector<ledger::ProcessUsage> attached_;
  std::vector<Bytes> believable_;
  Clock::time_point measured_at_;
  std::vector<std::uint64_t> busy_ns_then_;
};

}  // namespace gpuslice
