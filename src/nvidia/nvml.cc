#include "nvidia/nvml.h"

#include <array>

#include "abi/limits_nvml.h"
#include "base/files.h"
#include "base/text.h"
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

MemoryKind memory_kind_of(nvmlDevice_t device) {
  if (nvmlMemory_t memory{};
      NVML(nvmlDeviceGetMemoryInfo, device, &memory) == NVML_ERROR_NOT_SUPPORTED) {
    return MemoryKind::kHosts;
  }
  unsigned node = 0;
  return NVML(nvmlDeviceGetNumaNodeId, device, &node) == NVML_SUCCESS ? MemoryKind::kNumaNode
                                                                      : MemoryKind::kOwn;
}

// What cannot be reclaimed. It is 0 unless /proc/meminfo is about memory of that size, since a
// container can be shown its own limit there.
Bytes used_on_host(Bytes size) {
  const std::vector<std::string> fields = words(read_file("/proc/meminfo").value_or(""));
  const auto figure = [&](const char* name) {
    const auto found = std::ranges::find(fields, name);
    return fields.end() - found > 1 ? parse_integer<Bytes>(found[1]).value_or(0) * 1024 : 0;
  };
  const Bytes total = figure("MemTotal:");
  const Bytes available = figure("MemAvailable:");
  return std::abs(total - size) <= size / 16 ? std::max<Bytes>(size - available, 0) : 0;
}

// NVML ends an instance's name with it, as in "NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb".
std::string profile_of(const std::string& name, const nvmlDeviceAttributes_t& size) {
  if (const std::size_t mark = name.rfind("MIG "); mark != name.npos) return name.substr(mark + 4);
  const bool is_part = size.computeInstanceSliceCount < size.gpuInstanceSliceCount;
  return fmt::format("{}{}g.{}gb",
                     is_part ? fmt::format("{}c.", size.computeInstanceSliceCount) : "",
                     size.gpuInstanceSliceCount, (size.memorySizeMB + 1023) / 1024);
}

// The driver's table has lines such as "gpu0/gi11/ci0/access 103", by the parent's minor number. It
// lists every instance that there could be, so it never changes.
std::vector<std::string> device_nodes_of(std::optional<int> minor, const MigInstance& instance) {
  static const std::vector<std::string> table =
      words(read_file("/proc/driver/nvidia-caps/mig-minors").value_or(""));
  const std::string stem = fmt::format("gpu{}/gi{}", minor.value_or(-1), instance.gpu_instance);
  std::vector<std::string> nodes;
  for (const std::string& name : {stem, fmt::format("{}/ci{}", stem, instance.compute_instance)}) {
    const auto found = std::ranges::find(table, name + "/access");
    if (table.end() - found > 1) nodes.push_back("/dev/nvidia-caps/nvidia-cap" + found[1]);
  }
  return nodes;
}

// Little is documented of what an instance's handle answers, so the rest is the parent's.
Gpu identify_instance(const Gpu& parent, nvmlDevice_t handle, int index, int slices_in_gpu) {
  constexpr std::string_view kAction = "identify a MIG instance";
  Gpu gpu = parent;
  gpu.handle = handle;
  gpu.index.instance = index;
  std::array<char, NVML_DEVICE_UUID_V2_BUFFER_SIZE> text{};
  const auto room = static_cast<unsigned>(text.size());
  check(NVML(nvmlDeviceGetUUID, handle, text.data(), room), kAction);
  gpu.uuid = {text.data()};
  if (NVML(nvmlDeviceGetName, handle, text.data(), room) == NVML_SUCCESS) gpu.name = text.data();
  unsigned gpu_instance = 0;
  unsigned compute_instance = 0;
  nvmlDeviceAttributes_t size{};
  check(NVML(nvmlDeviceGetGpuInstanceId, handle, &gpu_instance), kAction);
  check(NVML(nvmlDeviceGetComputeInstanceId, handle, &compute_instance), kAction);
  check(NVML(nvmlDeviceGetAttributes_v2, handle, &size), kAction);
  gpu.instance = {parent.uuid, static_cast<int>(gpu_instance), static_cast<int>(compute_instance),
                  profile_of(gpu.name, size)};
  gpu.instance->device_nodes = device_nodes_of(gpu.minor, *gpu.instance);
  const std::int64_t slices = std::max(size.computeInstanceSliceCount, 1U);
  gpu.part_of_memory = {slices, std::max<std::int64_t>(size.gpuInstanceSliceCount, slices)};
  gpu.part_of_compute = {slices, std::max<std::int64_t>(slices_in_gpu, slices)};
  return gpu;
}

std::string why_no_driver_cap(const Gpu& gpu) {
  constexpr int kCudaWithCaps = 13040;
  if (gpu.mig) return "the driver has none for MIG";
  if (gpu.memory_kind == MemoryKind::kHosts) return "the driver has none for an integrated GPU";
  const bool has_it =
      cuda_version() >= kCudaWithCaps && nvml_library().has("nvmlDeviceSetMemoryLimits_v1");
  return has_it ? "" : "it needs driver 615 or later";
}

Reading read_totals(const Gpu& gpu) {
  if (gpu.memory_kind == MemoryKind::kHosts) return {.total = gpu.size};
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

void add_attributes(const Gpu& gpu, Device& device) {
  if (gpu.capability != 0) {
    device.compute_capability = fmt::format("{}.{}", gpu.capability / 10, gpu.capability % 10);
  }
  if (std::array<char, 80> text{}; NVML(nvmlSystemGetDriverVersion, text.data(),
                                        static_cast<unsigned>(text.size())) == NVML_SUCCESS) {
    device.driver_version = text.data();
  }
  if (const int version = cuda_version()) {
    device.cuda_version = fmt::format("{}.{}", version / 1000, version % 1000 / 10);
  }
  if (nvmlPciInfo_t pci{}; NVML(nvmlDeviceGetPciInfo_v3, gpu.board, &pci) == NVML_SUCCESS) {
    device.pci_bus_id = fmt::format("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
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
  gpu.board = gpu.handle;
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
    gpu.has_mig = true;
    gpu.mig = now == NVML_DEVICE_MIG_ENABLE;
  }
  gpu.memory_kind = memory_kind_of(gpu.handle);
  return gpu;
}

std::vector<Gpu> devices_on(Gpu gpu) {
  constexpr std::string_view kAction = "list its MIG instances";
  if (!gpu.has_mig) return {gpu};
  unsigned now = 0;
  unsigned next = 0;
  check(NVML(nvmlDeviceGetMigMode, gpu.handle, &now, &next), kAction);
  gpu.mig = now == NVML_DEVICE_MIG_ENABLE;
  unsigned count = 0;
  if (gpu.mig) check(NVML(nvmlDeviceGetMaxMigDeviceCount, gpu.handle, &count), kAction);
  std::vector<Gpu> instances;
  for (unsigned index = 0; index < count; ++index) {
    nvmlDevice_t handle = nullptr;
    const nvmlReturn_t result =
        NVML(nvmlDeviceGetMigDeviceHandleByIndex, gpu.handle, index, &handle);
    if (result == NVML_ERROR_NOT_FOUND || result == NVML_ERROR_NO_PERMISSION) continue;
    check(result, kAction);
    instances.push_back(
        identify_instance(gpu, handle, static_cast<int>(index), static_cast<int>(count)));
  }
  if (instances.empty()) return {gpu};
  return instances;
}

void throw_no_gpu() {
  throw Error(Code::kNoDriver, "the NVIDIA driver finds no GPU that this user may use",
              "check nvidia-smi, or try gpuslice without a GPU: gpuslice-sim -- COMMAND");
}

std::vector<Gpu> discover_gpus() {
  std::vector<Gpu> gpus;
  for (int index = 0, count = count_gpus(); index < count; ++index) {
    if (const auto gpu = identify_gpu(index))
      std::ranges::move(devices_on(*gpu), std::back_inserter(gpus));
  }
  if (gpus.empty()) throw_no_gpu();
  return gpus;
}

Device device_of(const Gpu& gpu) {
  constexpr int kVolta = 70;
  constexpr int kCudaWithMoreClients = 13010;
  Device device{gpu.uuid, gpu.index, gpu.minor, gpu.name};
  device.mig = gpu.instance;
  device.part_of_memory = gpu.part_of_memory;
  device.memory_kind = gpu.memory_kind;
  device.can.why_no_driver_cap = why_no_driver_cap(gpu);
  if (gpu.mig && !gpu.instance) {
    device.can.why_no_slices = device.can.why_no_mps = "it is in MIG mode, and has no instances";
  }
  if (gpu.capability != 0 && gpu.capability < kVolta) {
    device.can.why_no_mps = "its limits need compute capability 7.0";
  }
  if (cuda_version() >= kCudaWithMoreClients) device.can.mps_clients = 60;
  device.can.mps_clients = static_cast<int>(gpu.part_of_compute.of(device.can.mps_clients));
  if (device.mig) device.mig->mps_clients = device.can.mps_clients;
  add_attributes(gpu, device);
  return device;
}

std::vector<int> missing_gpus(const std::vector<Gpu>& found) {
  unsigned count = 0;
  check(NVML(nvmlDeviceGetCount_v2, &count), "count the GPUs");
  std::vector<int> missing;
  for (int index = 0; index < static_cast<int>(count); ++index) {
    const auto is_on_it = [&](const Gpu& gpu) { return gpu.index.gpu == index; };
    if (std::ranges::none_of(found, is_on_it)) missing.push_back(index);
  }
  return missing;
}

int cuda_version() {
  int version = 0;
  return NVML(nvmlSystemGetCudaDriverVersion_v2, &version) == NVML_SUCCESS ? version : 0;
}

Reading read_memory(const Gpu& gpu) {
  if (gpu.mig && !gpu.instance) return {};  // It has nothing to offer, and asking needs privilege.
  // Memory is taken and given back between these calls. Totals from both sides of the lists keep
  // that from looking like memory that nobody holds.
  Reading reading = read_totals(gpu);
  merge_list(gpu, "nvmlDeviceGetComputeRunningProcesses", false, reading.processes);
  merge_list(gpu, "nvmlDeviceGetGraphicsRunningProcesses", false, reading.processes);
  merge_list(gpu, "nvmlDeviceGetMPSComputeRunningProcesses", true, reading.processes);
  const Bytes used_after = read_totals(gpu).used;
  reading.moved = std::abs(used_after - reading.used);
  reading.used = std::min(reading.used, used_after);
  if (gpu.memory_kind == MemoryKind::kHosts) {
    for (const GpuProcess& process : reading.processes) reading.used += process.memory;
    reading.used_on_host = used_on_host(gpu.size);
  }
  if (nvmlComputeMode_t mode{}; NVML(nvmlDeviceGetComputeMode, gpu.board, &mode) == NVML_SUCCESS) {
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
  const nvmlReturn_t result = NVML(nvmlDeviceGetComputeMode, gpu.board, &mode);
  if (result == NVML_ERROR_NOT_SUPPORTED) return ComputeMode::kDefault;  // It has no others.
  check(result, "read the compute mode");
  return static_cast<ComputeMode>(mode);
}

void set_compute_mode(const Gpu& gpu, ComputeMode mode) {
  check(NVML(nvmlDeviceSetComputeMode, gpu.board, static_cast<nvmlComputeMode_t>(mode)),
        "set the compute mode");
}

// Where the driver keeps the count itself, it has no word for "no cap" but an error.
CgroupCap cgroup_cap(const Gpu& gpu, const std::string& cgroup) {
  nvmlGetMemoryLimits_v1_t limits{.nameSpace = cgroup.c_str()};
  const nvmlReturn_t result = NVML(nvmlDeviceGetMemoryLimits_v1, gpu.handle, &limits);
  if (result == NVML_ERROR_NOT_FOUND || result == NVML_ERROR_NOT_SUPPORTED) return {};
  check(result, "read the cap of " + cgroup);
  const auto limit = static_cast<Bytes>(limits.hardLimit);
  return {limit >= 0 ? std::optional(limit) : std::nullopt, static_cast<Bytes>(limits.currentUsed)};
}

// A job above its soft limit may be ended to make room for others, so that is as high as the hard.
void set_cgroup_cap(const Gpu& gpu, const std::string& cgroup, std::optional<Bytes> limit) {
  nvmlSetMemoryLimits_v1_t limits{cgroup.c_str(),
                                  static_cast<unsigned long long>(limit.value_or(0)),
                                  static_cast<unsigned long long>(limit.value_or(-1))};
  check(NVML(nvmlDeviceSetMemoryLimits_v1, gpu.handle, &limits), "set the cap of " + cgroup);
}

nvmlEventSet_st* subscribe_to_xids(const std::vector<Gpu>& gpus) {
  nvmlEventSet_t events = nullptr;
  if (NVML(nvmlEventSetCreate, &events) != NVML_SUCCESS) return nullptr;
  bool any = false;
  for (const Gpu& gpu : gpus) {
    any |= NVML(nvmlDeviceRegisterEvents, gpu.board, nvmlEventTypeXidCriticalError, events) ==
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
