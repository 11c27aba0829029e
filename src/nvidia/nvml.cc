#include "nvidia/nvml.h"

#include <array>

#include "abi/nvml.h"
#include "nvidia/library.h"

#define NVML(function, ...)                \
  nvml_library().call<decltype(function)>( \
      #function, NVML_ERROR_FUNCTION_NOT_FOUND __VA_OPT__(, ) __VA_ARGS__)

namespace gpuslice::nvidia {
namespace {

const Library& nvml_library() {
  static const Library loaded("libnvidia-ml.so.1");
  return loaded;
}

std::string describe(nvmlReturn_t result) {
  const char* text = nvml_library().call<decltype(nvmlErrorString)>("nvmlErrorString", "", result);
  return fmt::format("NVML error {}: {}", static_cast<unsigned>(result),
                     text != nullptr ? text : "");
}

void check(nvmlReturn_t result, std::string_view action) {
  if (result == NVML_SUCCESS) return;
  throw Error(result == NVML_ERROR_NO_PERMISSION ? Code::kDenied : Code::kGpuFault,
              fmt::format("cannot {} ({})", action, describe(result)));
}

Reading read_totals(const Gpu& gpu) {
  nvmlMemory_v2_t memory{.version = nvmlMemory_v2};
  if (NVML(nvmlDeviceGetMemoryInfo_v2, gpu.handle, &memory) != NVML_SUCCESS) {
    nvmlMemory_t old{};  // Before r510 the reserve counts as used, by no process.
    check(NVML(nvmlDeviceGetMemoryInfo, gpu.handle, &old), "read its memory");
    memory = {.total = old.total, .free = old.free};
  }
  return {static_cast<Bytes>(memory.total), static_cast<Bytes>(memory.reserved),
          static_cast<Bytes>(memory.total - memory.reserved - memory.free)};
}

// A list that cannot be had is empty: its memory still shows in the total. The original calls give
// all that is needed, and the records of `_v3` have another size in drivers 535.43 to 535.86.
void merge_list(const Gpu& gpu, const char* function, bool mps_clients,
                std::vector<GpuProcess>& merged) {
  std::vector<nvmlProcessInfo_v1_t> listed(64);
  unsigned count = 0;
  for (int attempt = 0;; ++attempt) {
    count = listed.size();
    const nvmlReturn_t result = nvml_library().call<decltype(nvmlDeviceGetComputeRunningProcesses)>(
        function, NVML_ERROR_FUNCTION_NOT_FOUND, gpu.handle, &count, listed.data());
    if (result == NVML_SUCCESS) break;
    if (result != NVML_ERROR_INSUFFICIENT_SIZE || attempt == 3) return;
    listed.resize(std::max<std::size_t>(count, listed.size()) * 2);
  }
  listed.resize(count);
  for (const nvmlProcessInfo_v1_t& info : listed) {
    const auto pid = static_cast<pid_t>(info.pid);
    auto entry = std::find_if(merged.begin(), merged.end(),
                              [&](const GpuProcess& process) { return process.pid == pid; });
    if (entry == merged.end()) entry = merged.insert(entry, {pid});
    entry->mps_client = entry->mps_client || mps_clients;
    const auto entries = std::ranges::count(listed, info.pid, &nvmlProcessInfo_v1_t::pid);
    entry->entries = std::max(entry->entries, static_cast<int>(entries));
    if (info.usedGpuMemory != NVML_VALUE_NOT_AVAILABLE) {
      entry->memory = std::max(entry->memory, static_cast<Bytes>(info.usedGpuMemory));
    }
  }
}

}  // namespace

int count_gpus() {
  // A driver that is still loading can fail once and then work.
  nvmlReturn_t result = NVML(nvmlInit_v2);
  if (result != NVML_SUCCESS) result = NVML(nvmlInit_v2);
  unsigned count = 0;
  if (result == NVML_SUCCESS) result = NVML(nvmlDeviceGetCount_v2, &count);
  if (result != NVML_SUCCESS) {
    throw Error(Code::kNoDriver,
                fmt::format("the NVIDIA driver does not work ({})", describe(result)),
                fmt::format("check nvidia-smi, {}", kTrySimulator));
  }
  return static_cast<int>(count);
}

std::optional<Gpu> identify_gpu(int index) {
  Gpu gpu{.index = index};
  std::array<char, NVML_DEVICE_UUID_V2_BUFFER_SIZE> text{};
  const auto room = static_cast<unsigned>(text.size());
  if (NVML(nvmlDeviceGetHandleByIndex_v2, static_cast<unsigned>(index), &gpu.handle) !=
          NVML_SUCCESS ||
      NVML(nvmlDeviceGetUUID, gpu.handle, text.data(), room) != NVML_SUCCESS) {
    return std::nullopt;  // Lost, or closed to us by a cgroup. The others can still serve.
  }
  gpu.uuid = {text.data()};
  if (NVML(nvmlDeviceGetName, gpu.handle, text.data(), room) == NVML_SUCCESS) {
    gpu.name = text.data();
  }
  if (unsigned minor = 0; NVML(nvmlDeviceGetMinorNumber, gpu.handle, &minor) == NVML_SUCCESS) {
    gpu.minor = static_cast<int>(minor);
  }
  if (int major = 0, minor = 0;
      NVML(nvmlDeviceGetCudaComputeCapability, gpu.handle, &major, &minor) == NVML_SUCCESS) {
    gpu.capability = major * 10 + minor;
  }
  if (unsigned now = 0, next = 0;
      NVML(nvmlDeviceGetMigMode, gpu.handle, &now, &next) == NVML_SUCCESS) {
    gpu.mig = now == NVML_DEVICE_MIG_ENABLE;
  }
  return gpu;
}

void throw_no_gpu() {
  throw Error(Code::kNoDriver, "the NVIDIA driver finds no GPU that this user may use",
              "check nvidia-smi, or try gpuslice without a GPU: gpuslice-sim -- COMMAND");
}

std::vector<Gpu> discover_gpus() {
  std::vector<Gpu> gpus;
  for (int index = 0, count = count_gpus(); index < count; ++index) {
    if (auto gpu = identify_gpu(index)) gpus.push_back(std::move(*gpu));
  }
  if (gpus.empty()) throw_no_gpu();
  return gpus;
}

Device device_of(const Gpu& gpu) {
  constexpr int kVolta = 70;
  constexpr int kCudaWithMoreClients = 13010;
  Device device{gpu.uuid, gpu.index, gpu.minor, gpu.name};
  if (gpu.mig) device.can.why_no_slices = "it is in MIG mode, which gpuslice does not support";
  if (gpu.capability != 0 && gpu.capability < kVolta) {
    device.can.why_no_mps = "its limits need compute capability 7.0";
  }
  if (cuda_version() >= kCudaWithMoreClients) device.can.mps_clients = 60;
  return device;
}

std::vector<int> missing_gpus(const std::vector<Gpu>& found) {
  unsigned count = 0;
  check(NVML(nvmlDeviceGetCount_v2, &count), "count the GPUs");
  std::vector<int> missing;
  for (int index = 0; index < static_cast<int>(count); ++index) {
    if (std::ranges::count(found, index, &Gpu::index) == 0) missing.push_back(index);
  }
  return missing;
}

int cuda_version() {
  int version = 0;
  return NVML(nvmlSystemGetCudaDriverVersion_v2, &version) == NVML_SUCCESS ? version : 0;
}

Reading read_memory(const Gpu& gpu) {
  // Memory is taken and given back between these calls. Totals from both sides of the lists keep
  // that from looking like memory that nobody holds.
  Reading reading = read_totals(gpu);
  merge_list(gpu, "nvmlDeviceGetComputeRunningProcesses", false, reading.processes);
  merge_list(gpu, "nvmlDeviceGetGraphicsRunningProcesses", false, reading.processes);
  merge_list(gpu, "nvmlDeviceGetMPSComputeRunningProcesses", true, reading.processes);
  const Bytes used_after = read_totals(gpu).used;
  reading.moved = std::abs(used_after - reading.used);
  reading.used = std::min(reading.used, used_after);
  if (nvmlComputeMode_t mode{}; NVML(nvmlDeviceGetComputeMode, gpu.handle, &mode) == NVML_SUCCESS) {
    reading.compute_mode = static_cast<ComputeMode>(mode);
  }
  return reading;
}

std::optional<int> utilization(const Gpu& gpu) {
  nvmlUtilization_t rates{};
  if (NVML(nvmlDeviceGetUtilizationRates, gpu.handle, &rates) != NVML_SUCCESS) return std::nullopt;
  return static_cast<int>(rates.gpu);
}

std::optional<std::map<pid_t, int>> utilization_by_process(const Gpu& gpu) {
  const auto since = (std::chrono::system_clock::now() - 1s).time_since_epoch() / 1us;
  std::vector<nvmlProcessUtilizationSample_t> samples(1024);
  auto count = static_cast<unsigned>(samples.size());
  const nvmlReturn_t result = NVML(nvmlDeviceGetProcessUtilization, gpu.handle, samples.data(),
                                   &count, static_cast<unsigned long long>(since));
  if (result != NVML_SUCCESS && result != NVML_ERROR_NOT_FOUND) return std::nullopt;
  samples.resize(result == NVML_SUCCESS ? count : 0);
  std::sort(samples.begin(), samples.end(),
            [](const auto& a, const auto& b) { return a.timeStamp < b.timeStamp; });
  std::map<pid_t, int> latest;
  for (const auto& sample : samples) {
    latest[static_cast<pid_t>(sample.pid)] = static_cast<int>(sample.smUtil);
  }
  return latest;
}

ComputeMode compute_mode(const Gpu& gpu) {
  nvmlComputeMode_t mode{};
  check(NVML(nvmlDeviceGetComputeMode, gpu.handle, &mode), "read the compute mode");
  return static_cast<ComputeMode>(mode);
}

void set_compute_mode(const Gpu& gpu, ComputeMode mode) {
  check(NVML(nvmlDeviceSetComputeMode, gpu.handle, static_cast<nvmlComputeMode_t>(mode)),
        "set the compute mode");
}

nvmlEventSet_st* subscribe_to_xids(const std::vector<Gpu>& gpus) {
  nvmlEventSet_t events = nullptr;
  if (NVML(nvmlEventSetCreate, &events) != NVML_SUCCESS) return nullptr;
  bool any = false;
  for (const Gpu& gpu : gpus) {
    any |= NVML(nvmlDeviceRegisterEvents, gpu.handle, nvmlEventTypeXidCriticalError, events) ==
           NVML_SUCCESS;
  }
  if (!any) NVML(nvmlEventSetFree, events);
  return any ? events : nullptr;
}

std::optional<Xid> wait_for_xid(nvmlEventSet_st* events, Milliseconds timeout) {
  nvmlEventData_t event{};
  const nvmlReturn_t result =
      NVML(nvmlEventSetWait_v2, events, &event, static_cast<unsigned>(timeout.count()));
  if (result == NVML_ERROR_TIMEOUT) return std::nullopt;
  check(result, "wait for events");
  return Xid{event.device, event.eventData};
}

}  // namespace gpuslice::nvidia
