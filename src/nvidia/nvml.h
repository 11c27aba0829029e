// NVML, loaded at run time. Any call can block for as long as the driver does, so callers that
// must not hang use a thread. Safe to call from several at once.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/gpu_uuid.h"
#include "base/units.h"
#include "slices/device.h"

struct nvmlDevice_st;
struct nvmlEventSet_st;

namespace gpuslice::nvidia {

struct Gpu {
  nvmlDevice_st* handle = nullptr;
  GpuUuid uuid;
  int index = 0;             // NVML's, which follows the PCI bus
  std::optional<int> minor;  // of /dev/nvidiaN
  std::string name;
  int capability = 0;  // 75 for 7.5; 0 if unknown
  bool mig = false;
};

struct GpuProcess {
  pid_t pid = 0;     // the host's, or with newer drivers as our own namespace knows it
  Bytes memory = 0;  // 0 if NVML does not say
  bool mps_client = false;
  int entries = 1;  // how many times one list has it

  // Under gVisor all of a sandbox's processes are listed as this one, with the sum of their memory.
  bool may_be_several() const { return pid == 1; }
};

enum class ComputeMode { kDefault = 0, kProhibited = 2, kExclusiveProcess = 3 };

struct Reading {
  Bytes total = 0;
  Bytes reserved = 0;  // by the driver
  Bytes used = 0;
  std::vector<GpuProcess> processes;  // each once
  ComputeMode compute_mode = ComputeMode::kDefault;
  Bytes moved = 0;  // how much more than `used` was in use at one end of the reading
};

struct Xid {
  nvmlDevice_st* gpu;  // null if the driver cannot tell which
  std::uint64_t number;
};

// Throws Error(kNoDriver) unless there is a driver and at least one GPU that answers.
std::vector<Gpu> discover_gpus();
// The same in steps, so that a GPU which hangs need not hold up the others.
int count_gpus();
std::optional<Gpu> identify_gpu(int index);
[[noreturn]] void throw_no_gpu();

Device device_of(const Gpu& gpu);

// The rest need count_gpus() to have succeeded, and throw Error(kGpuFault).
int cuda_version();  // 13010 for 13.1; 0 if unknown
// The indices that the driver counts and `found` lacks: GPUs that are lost, or that a cgroup hides.
std::vector<int> missing_gpus(const std::vector<Gpu>& found);
Reading read_memory(const Gpu& gpu);
std::optional<int> utilization(const Gpu& gpu);  // percent of the time in which a kernel ran
// The same for each process that ran one in the last second. MPS's clients count as their server.
std::optional<std::map<pid_t, int>> utilization_by_process(const Gpu& gpu);
ComputeMode compute_mode(const Gpu& gpu);
void set_compute_mode(const Gpu& gpu, ComputeMode mode);  // needs root

// Null if no GPU reports events.
nvmlEventSet_st* subscribe_to_xids(const std::vector<Gpu>& gpus);
std::optional<Xid> wait_for_xid(nvmlEventSet_st* events, Milliseconds timeout);

}  // namespace gpuslice::nvidia
