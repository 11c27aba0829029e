// What a slice has been granted, as the agent writes it and the quota library reads it.
//
// A slice is a directory that holds kLedgerFile and kPidSocket. A job finds it at kContainerSlice
// or, if nothing is there, through kSliceVariable. The fixed path comes first so that a container's
// own environment cannot undo its limits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace gpuslice::ledger {

inline constexpr const char* kSliceVariable = "GPUSLICE_SLICE";
inline constexpr const char* kContainerSlice = "/run/gpuslice-slice";
inline constexpr const char* kLedgerFile = "ledger";
inline constexpr const char* kPidSocket = "pid.sock";
// The pipe directory of an MPS daemon that the job starts without naming one.
inline constexpr const char* kOwnMpsDirectory = "mps";

inline constexpr std::size_t kMaxGpus = 16;
inline constexpr std::size_t kMaxProcesses = 1024;

// As a memory limit: usage is counted, nothing is refused, and the GPU shows its own size.
inline constexpr std::uint64_t kUncapped = UINT64_MAX;

// Compute is counted in hundredths of a percent of one GPU.
inline constexpr std::uint32_t kWholeCompute = 10'000;

// The size of a GPU's turn page. The agent creates it full of zeros and never reads it.
inline constexpr std::size_t kTurnPageSize = 16384;

// Text is terminated by a zero byte.
template <std::size_t kSize>
using Text = std::array<char, kSize>;

enum class Mode : std::uint32_t { kIsolated = 1, kOverlap = 2 };

constexpr bool is_instance(std::string_view uuid) { return uuid.starts_with("MIG-"); }

struct GpuTerms {
  Text<48> uuid;  // "GPU-…" or "MIG-…", as NVML spells it
  std::uint64_t memory_limit;
  std::uint32_t compute;  // 0: no limit and no guarantee
  // -1, 0 or 1: who goes first for time that no guarantee claims. Agents that did not know these
  // two wrote 0.
  std::int16_t priority;
  std::uint16_t suspendable;  // the same for every GPU; see suspension.h
};

struct Terms {
  Text<128> name;
  Mode mode;
  std::uint32_t burst;      // nonzero: `compute` is a guarantee and not a ceiling
  std::uint32_t processes;  // overlap: how many processes divide `compute` on each GPU
  // overlap: the CUDA_MPS_ACTIVE_THREAD_PERCENTAGE that the job was started with, or 0. Any other
  // value in a process's environment is the job's own choice, and can only lower its share.
  std::uint32_t launch_percentage;
  Text<96> mps_pipe_directory;  // overlap only
  Text<256> turns_directory;    // holds one turn page for each GPU, named by its UUID
  std::uint32_t gpu_count;
  std::uint32_t whole;                  // see is_whole(); agents that did not know it wrote 0
  std::array<GpuTerms, kMaxGpus> gpus;  // in the order in which the job numbers them

  // The job has its GPUs to itself, with all of their memory and no limit on compute, so it has no
  // neighbour to be kept from. This stops being true if the slice is shrunk.
  constexpr bool is_whole() const { return whole != 0; }
  constexpr bool is_suspendable() const { return gpus[0].suspendable != 0; }
  // The job may run an MPS daemon for itself.
  constexpr bool allows_own_mps() const { return is_whole() && mode == Mode::kIsolated; }
};
static_assert(sizeof(Terms) == 1528);

// What the agent sends, unasked, to whoever connects to kPidSocket (SOCK_STREAM), before it hangs
// up. Nobody listens while the agent is down, and a job must carry on without it.
struct PidReply {
  std::uint32_t version;  // kPidReplyVersion
  std::int32_t host_pid;  // the caller's; 0 if the agent is not in the host's PID namespace
};
inline constexpr std::uint32_t kPidReplyVersion = 1;

}  // namespace gpuslice::ledger
