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

// A GPU, or a MIG instance.
struct Gpu {
  nvmlDevice_st* handle = nullptr;
  GpuUuid uuid;
  GpuIndex index;
  std::optional<int> minor;  // of /dev/nvidiaN
  std::string name;
  int capability = 0;              // 75 for 7.5; 0 if unknown
  nvmlDevice_st* board = nullptr;  // the GPU's own handle, which for an instance is its parent's
  bool has_mig = false;            // whether or not it is turned on
  bool mig = false;                // It is in MIG mode.
  std::optional<MigInstance> instance;
  Fraction part_of_memory;   // of its GPU instance
  Fraction part_of_compute;  // of its parent
  MemoryKind memory_kind = MemoryKind::kOwn;
  Bytes size = 0;  // for MemoryKind::kHosts, once somebody has asked CUDA

  bool operator==(const Gpu&) const = default;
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
  Bytes moved = 0;         // how much more than `used` was in use at one end of the reading
  Bytes used_on_host = 0;  // where the memory is the host's: by all programs, if Linux says
};

// What the driver holds a cgroup to on one GPU.
struct CgroupCap {
  std::optional<Bytes> limit;
  Bytes used = 0;
};

struct Xid {
  nvmlDevice_st* gpu;  // null if the driver cannot tell which
  std::uint64_t number;
};

// Instances stand in their parent's place. Throws Error(kNoDriver) unless there is a driver and at
// least one GPU that answers.
std::vector<Gpu> discover_gpus();
// The same in steps, so that a GPU which hangs need not hold up the others.
int count_gpus();
std::optional<Gpu> identify_gpu(int index);
// Its instances as they are now; or the GPU itself if it has none. Throws Error(kGpuFault).
std::vector<Gpu> devices_on(Gpu gpu);
[[noreturn]] void throw_no_gpu();

Device device_of(const Gpu& gpu);

// The rest need count_gpus() to have succeeded, and throw Error(kGpuFault).
int cuda_version();  // 13010 for 13.1; 0 if unknown
// The indices that the driver counts and `found` lacks: GPUs that are lost, or that a cgroup hides.
std::vector<int> missing_gpus(const std::vector<Gpu>& found);
// For a compute instance, the totals are those of its GPU instance. Where the memory is the host's,
// `used` is what the listed processes hold.
Reading read_memory(const Gpu& gpu);
std::optional<int> utilization(const Gpu& gpu);  // percent of the time in which a kernel ran
// The same for each process that ran one in the last second. MPS's clients count as their server.
std::optional<std::map<pid_t, int>> utilization_by_process(const Gpu& gpu);
ComputeMode compute_mode(const Gpu& gpu);
void set_compute_mode(const Gpu& gpu, ComputeMode mode);  // needs root

// `cgroup` is a directory. Setting needs root, and no limit takes the cap off.
CgroupCap cgroup_cap(const Gpu& gpu, const std::string& cgroup);
void set_cgroup_cap(const Gpu& gpu, const std::string& cgroup, std::optional<Bytes> limit);

// Null if no GPU reports events. Instances have none of their own.
nvmlEventSet_st* subscribe_to_xids(const std::vector<Gpu>& gpus);
std::optional<Xid> wait_for_xid(nvmlEventSet_st* events, Milliseconds timeout);

}  // namespace gpuslice::nvidia
