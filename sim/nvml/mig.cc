// Finding a GPU's MIG instances. Making and destroying them is for `gpuslice-sim set mig`.
#include "nvml/library.h"

namespace sim::nvml {
namespace {

struct Attributes {
  unsigned sms, copy_engines, decoders, encoders, jpeg_engines, optical_flow_engines;
  unsigned gpu_slices, slices;
  uint64_t memory_mib;
};

template <typename T, typename Value>
Return report_of_instance(Device device, T* out, Value value) {
  const auto store = [&](Machine& machine, int gpu) {
    if (!is_instance(gpu)) return kInvalidArgument;
    *out = value(machine, gpu);
    return kSuccess;
  };
  return with_device(device, store, out);
}

}  // namespace

NVML_API Return nvmlDeviceGetMigMode(Device device, unsigned* current, unsigned* pending) {
  const auto store = [&](Machine& machine, int gpu) {
    if (machine.mig_mode(gpu) == MigMode::kUnsupported) return kNotSupported;
    *current = *pending = machine.mig_mode(gpu) == MigMode::kOn ? 1 : 0;
    return kSuccess;
  };
  return with_board(device, store, current, pending);
}

NVML_API Return nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned* out) {
  return report_of_board(device, out, [](Machine& machine, int gpu) {
    return machine.mig_mode(gpu) == MigMode::kOn ? kMigSlices : 0;
  });
}

NVML_API Return nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned index, Device* out) {
  const auto find = [&](Machine& machine, int gpu) {
    if (is_instance(gpu) || index >= kMigSlices) return kInvalidArgument;
    if (machine.mig_mode(gpu) != MigMode::kOn) return kNotSupported;
    for (const int instance : machine.instances_of(gpu)) {
      if (machine.instance(instance).index != static_cast<int>(index)) continue;
      *out = device_handle(instance);
      return kSuccess;
    }
    return kNotFound;
  };
  return with_device(device, find, out);
}

NVML_API Return nvmlDeviceIsMigDeviceHandle(Device device, unsigned* out) {
  return report(device, out, [](Machine&, int gpu) { return is_instance(gpu) ? 1 : 0; });
}

NVML_API Return nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device device, Device* out) {
  return report_of_instance(
      device, out, [](Machine& machine, int gpu) { return device_handle(machine.board_of(gpu)); });
}

NVML_API Return nvmlDeviceGetGpuInstanceId(Device device, unsigned* out) {
  return report_of_instance(
      device, out, [](Machine& machine, int gpu) { return machine.instance(gpu).gpu_instance; });
}

NVML_API Return nvmlDeviceGetComputeInstanceId(Device device, unsigned* out) {
  return report_of_instance(device, out, [](Machine& machine, int gpu) {
    return machine.instance(gpu).compute_instance;
  });
}

NVML_API Return nvmlDeviceGetAttributes_v2(Device device, Attributes* out) {
  return report_of_instance(device, out, [](Machine& machine, int gpu) {
    const Instance& instance = machine.instance(gpu);
    return Attributes{.sms = static_cast<unsigned>(machine.sm_count(gpu)),
                      .gpu_slices = static_cast<unsigned>(instance.gpu_slices),
                      .slices = static_cast<unsigned>(instance.slices),
                      .memory_mib = instance.memory / kMiB};
  });
}

}  // namespace sim::nvml
