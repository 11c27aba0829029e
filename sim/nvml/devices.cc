// Starting NVML, finding GPUs, and their properties.
#include <strings.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "nvml/library.h"

namespace sim::nvml {
namespace {

constexpr auto kIndices = [] {
  std::array<int, kMaxDevices> indices{};
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}();
constexpr Nanos kRealMemoryTime = 12'000;
std::atomic<int> init_count;

struct Memory {
  uint64_t total, free, used;
};
struct MemoryV2 {
  unsigned version;
  uint64_t total, reserved, free, used;
};
struct PciInfo {
  char short_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

Return copy_text(const std::string& text, char* out, unsigned size) {
  if (out == nullptr) return kInvalidArgument;
  if (text.size() >= size) return kInsufficientSize;
  std::memcpy(out, text.c_str(), text.size() + 1);
  return kSuccess;
}

// It is the first handle that opens the GPUs, which then stay open for as long as the process
// lives.
void wake_gpus(Machine& machine) {
  static const Nanos ready = [&]() -> Nanos {
    const auto sleeps = [&](int gpu) { return machine.get(Knob::wake_time, gpu) != 0; };
    if (std::none_of(kIndices.begin(), kIndices.begin() + machine.gpu_count, sleeps)) return 0;
    static const auto& member = *new std::optional(Machine::join(Role::kMonitor));
    Nanos latest = 0;
    for (int gpu = 0; member && gpu < machine.gpu_count; ++gpu) {
      latest = std::max(latest, machine.wake(gpu, member->id));
    }
    return latest;
  }();
  if (ready != 0) sleep_for(std::max<Nanos>(ready - now(), 0));
}

template <typename Matches>
Return find_device(Device* out, Return otherwise, Matches matches) {
  Machine* machine = initialized_machine();
  if (machine == nullptr) return kUninitialized;
  wake_gpus(*machine);
  for (const int gpu : machine->devices()) {
    if (!matches(*machine, gpu)) continue;
    return report(device_handle(gpu), out, [&](Machine&, int) { return device_handle(gpu); });
  }
  return otherwise;
}

template <typename T, typename Value>
Return report_system(T* out, Value value) {
  const Machine* machine = initialized_machine();
  if (machine == nullptr) return kUninitialized;
  if (out == nullptr) return kInvalidArgument;
  *out = static_cast<T>(value(*machine));
  return kSuccess;
}

Return report_version(const std::string& prefix, char* out, unsigned size) {
  const Machine* machine = initialized_machine();
  if (machine == nullptr) return kUninitialized;
  const int64_t api = machine->get(Knob::driver_version);
  const char* release = machine->get(Knob::nvml_long_records) != 0 ? "535.54.03"
                        : api >= 13040                             ? "615.71.09"
                        : api >= 13020                             ? "595.45.04"
                        : api >= 13000                             ? "580.65.06"
                        : api >= 12000                             ? "535.261.03"
                                                                   : "455.23.05";
  return copy_text(prefix + release, out, size);
}

Return initialize() {
  Machine* machine = Machine::find();
  if (machine == nullptr) return kDriverNotLoaded;
  if (machine->take_failure(Knob::nvml_init_failures)) return kUnknown;
  ++init_count;
  return kSuccess;
}

Return cuda_version(int* out) {
  return report_system(out,
                       [](const Machine& machine) { return machine.get(Knob::driver_version); });
}

Return count_devices(unsigned* out) {
  return report_system(out, [](const Machine& machine) { return machine.gpu_count; });
}

Return device_at(unsigned index, Device* out) {
  return find_device(out, kInvalidArgument, [&](const Machine&, unsigned gpu) {
    return gpu == index && index < kMaxGpus;
  });
}

Return device_on_bus(const char* id, Device* out) {
  if (id == nullptr) return kInvalidArgument;
  return find_device(out, kNotFound, [&](const Machine& machine, int gpu) {
    return strcasecmp(id, machine.pci_bus_id(gpu, 4).c_str()) == 0 ||
           strcasecmp(id, machine.pci_bus_id(gpu, 8).c_str()) == 0;
  });
}

Return read_memory(Device device, MemoryV2* out) {
  if (out != nullptr && out->version != versioned<MemoryV2>(2)) return kVersionMismatch;
  const auto store = [&](Machine& machine, int gpu) {
    spend(machine, kRealMemoryTime);
    if (machine.choice(Knob::unified, gpu) == "integrated") return kNotSupported;
    if (is_closed_parent(machine, gpu)) return kNoPermission;
    const uint64_t whole = machine.gpus[gpu].memory;
    const uint64_t cgroup = machine.has_cgroup_caps() ? cgroups_of("self")[0] : 0;
    const auto [total, free] =
        machine.as_shown_in(cgroup, gpu, {whole, machine.reported_free(gpu)});
    const uint64_t reserved = total == whole ? whole - machine.usable(gpu) : 0;
    *out = {out->version, total, reserved, free, total - reserved - free};
    return kSuccess;
  };
  return with_device(device, store, out);
}

// Unlike libcuda, NVML is not linked SYMBOLIC. In drivers 535 and 550 some of its original calls go
// through the loader to their later versions, and so come back to a preload that has those.
template <typename Function>
Function* reentrant(Function* exported, Function* internal) {
  const Machine* machine = initialized_machine();
  return machine != nullptr && machine->get(Knob::nvml_reenters) != 0 ? exported : internal;
}

}  // namespace

Device device_handle(int gpu) { return &kIndices[gpu]; }

Machine* initialized_machine() { return init_count > 0 ? Machine::find() : nullptr; }

Return check_device(Device device) {
  const Machine* machine = initialized_machine();
  if (machine == nullptr) return kUninitialized;
  if (device < kIndices.begin() || device >= kIndices.end() || !machine->exists(*device)) {
    return kInvalidArgument;
  }
  while (machine->get(Knob::nvml_hangs, *device) != 0) sleep_for(10 * kMillisecond);
  return machine->get(Knob::gpu_lost, *device) != 0 ? kGpuIsLost : kSuccess;
}

NVML_EXPORT(nvmlInit, initialize, (), ())
NVML_EXPORT(nvmlInit_v2, initialize, (), ())
NVML_EXPORT(nvmlInitWithFlags, initialize, (unsigned /*flags*/), ())

NVML_API Return nvmlShutdown() {
  if (init_count == 0) return kUninitialized;
  --init_count;
  return kSuccess;
}

NVML_API const char* nvmlErrorString(Return result) {
  switch (result) {
    case kSuccess:
      return "Success";
    case kUninitialized:
      return "Uninitialized";
    case kInvalidArgument:
      return "Invalid Argument";
    case kNotSupported:
      return "Not Supported";
    case kNoPermission:
      return "Insufficient Permissions";
    case kNotFound:
      return "Not Found";
    case kInsufficientSize:
      return "Insufficient Size";
    case kDriverNotLoaded:
      return "Driver Not Loaded";
    case kTimeout:
      return "Timeout";
    case kFunctionNotFound:
      return "Function Not Found";
    case kOperatingSystem:
      return "The operating system has blocked the request.";
    case kGpuIsLost:
      return "GPU is lost";
    case kVersionMismatch:
      return "Argument version mismatch";
    default:
      return "Unknown Error";
  }
}

NVML_API Return nvmlSystemGetDriverVersion(char* out, unsigned size) {
  return report_version("", out, size);
}

NVML_API Return nvmlSystemGetNVMLVersion(char* out, unsigned size) {
  return report_version("13.", out, size);
}

NVML_EXPORT(nvmlSystemGetCudaDriverVersion, cuda_version, (int* out), (out))
NVML_EXPORT(nvmlSystemGetCudaDriverVersion_v2, cuda_version, (int* out), (out))
NVML_EXPORT(nvmlDeviceGetCount_v2, count_devices, (unsigned* out), (out))
NVML_EXPORT(nvmlDeviceGetHandleByIndex_v2, device_at, (unsigned index, Device* out), (index, out))
NVML_EXPORT(nvmlDeviceGetHandleByPciBusId_v2, device_on_bus, (const char* id, Device* out),
            (id, out))
NVML_EXPORT(nvmlDeviceGetMemoryInfo_v2, read_memory, (Device device, MemoryV2* out), (device, out))

// It asks for every GPU, to leave out those that the caller may not use.
NVML_API Return nvmlDeviceGetCount(unsigned* out) {
  if (const Return refusal = count_devices(out); refusal != kSuccess) return refusal;
  for (unsigned index = 0; index < *out; ++index) {
    Device device = nullptr;
    const Return result = reentrant(nvmlDeviceGetHandleByIndex_v2, device_at)(index, &device);
    if (result != kSuccess) return kUnknown;
  }
  return kSuccess;
}

NVML_API Return nvmlDeviceGetHandleByIndex(unsigned index, Device* out) {
  return reentrant(nvmlDeviceGetHandleByIndex_v2, device_at)(index, out);
}

NVML_API Return nvmlDeviceGetHandleByPciBusId(const char* id, Device* out) {
  return reentrant(nvmlDeviceGetHandleByPciBusId_v2, device_on_bus)(id, out);
}

NVML_API Return nvmlDeviceGetHandleByUUID(const char* uuid, Device* out) {
  if (uuid == nullptr) return kInvalidArgument;
  return find_device(out, kNotFound,
                     [&](const Machine& machine, int gpu) { return machine.uuid(gpu) == uuid; });
}

NVML_API Return nvmlDeviceGetIndex(Device device, unsigned* out) {
  return report(device, out, [](Machine& machine, int gpu) {
    return is_instance(gpu) ? machine.instance(gpu).index : gpu;
  });
}

NVML_API Return nvmlDeviceGetMinorNumber(Device device, unsigned* out) {
  return report_of_board(device, out, [](Machine& machine, int gpu) { return machine.minor(gpu); });
}

NVML_API Return nvmlDeviceGetUUID(Device device, char* out, unsigned size) {
  return with_device(
      device, [&](Machine& machine, int gpu) { return copy_text(machine.uuid(gpu), out, size); });
}

NVML_API Return nvmlDeviceGetName(Device device, char* out, unsigned size) {
  return with_device(
      device, [&](Machine& machine, int gpu) { return copy_text(machine.name(gpu), out, size); });
}

NVML_API Return nvmlDeviceGetPciInfo_v3(Device device, PciInfo* out) {
  return report_of_board(device, out, [](Machine& machine, int gpu) {
    PciInfo info{.bus = machine.pci_bus(gpu), .device_id = 0x20B010DE};
    copy_text(machine.pci_bus_id(gpu, 4), info.short_bus_id, sizeof info.short_bus_id);
    copy_text(machine.pci_bus_id(gpu, 8), info.bus_id, sizeof info.bus_id);
    return info;
  });
}

NVML_API Return nvmlDeviceGetCudaComputeCapability(Device device, int* major, int* minor) {
  const auto store = [&](Machine& machine, int gpu) {
    *major = static_cast<int>(machine.get(Knob::capability, gpu) / 10);
    *minor = static_cast<int>(machine.get(Knob::capability, gpu) % 10);
    return kSuccess;
  };
  return with_board(device, store, major, minor);
}

NVML_API Return nvmlDeviceGetNumGpuCores(Device device, unsigned* out) {
  return report_of_board(device, out, [](Machine& machine, int gpu) {
    return 128 * machine.get(Knob::sm_count, gpu);
  });
}

NVML_API Return nvmlDeviceGetNumaNodeId(Device device, unsigned* out) {
  const auto store = [&](Machine& machine, int gpu) {
    if (machine.choice(Knob::unified, gpu) != "numa") return kNotSupported;
    *out = 1 + gpu;
    return kSuccess;
  };
  return with_board(device, store, out);
}

NVML_API Return nvmlDeviceGetPersistenceMode(Device device, int* out) {
  return report(device, out, [](Machine& machine, int gpu) {
    return machine.get(Knob::wake_time, gpu) == 0 ? 1 : 0;
  });
}

// The first version counts the driver's reserve as used.
NVML_API Return nvmlDeviceGetMemoryInfo(Device device, Memory* out) {
  if (out == nullptr) return read_memory(device, nullptr);
  MemoryV2 memory{.version = versioned<MemoryV2>(2)};
  const Return result = reentrant(nvmlDeviceGetMemoryInfo_v2, read_memory)(device, &memory);
  if (result == kSuccess) *out = {memory.total, memory.free, memory.total - memory.free};
  return result;
}

NVML_API Return nvmlDeviceGetComputeMode(Device device, int* out) {
  const Return refusal = with_board(device, [](Machine& machine, int gpu) {
    const auto answer = machine.choice(Knob::nvml_compute_mode, gpu);
    return answer == "given" ? kSuccess : answer == "not_supported" ? kNotSupported : kNoPermission;
  });
  if (refusal != kSuccess) return refusal;
  return report_of_board(device, out, [](Machine& machine, int gpu) {
    return static_cast<int>(machine.get(Knob::compute_mode, gpu));
  });
}

NVML_API Return nvmlDeviceSetComputeMode(Device device, int mode) {
  return with_board(device, [&](Machine& machine, int gpu) {
    if (mode < kDefaultMode || mode > kExclusiveProcess) return kInvalidArgument;
    if (mode == 1 || machine.mig_mode(gpu) == MigMode::kOn) return kNotSupported;
    if (!is_privileged(machine)) return kNoPermission;
    machine.set(Knob::compute_mode, gpu, mode);
    return kSuccess;
  });
}

}  // namespace sim::nvml
