// What a program can ask about its GPUs.
#include "cuda/device.h"

#include <strings.h>

#include <cstdio>

#include "cuda/memory.h"

namespace sim::cuda {
namespace {

int attribute(int which, int gpu) {
  const Process& self = process();
  switch (which) {
    case 1:
    case 2:
    case 3:
      return kThreadsInBlock;  // In all, and along its x and y.
    case 4:
      return 64;
    case 5:
      return INT32_MAX;  // Blocks along a grid's x, then y and z.
    case 6:
    case 7:
      return 65535;
    case 8:
      return kSharedMemoryInBlock;
    case 9:
    case 12:
    case 82:
      return 65536;  // Constant memory, and registers in a block and on a multiprocessor.
    case 10:
      return 32;  // Threads in a warp.
    case 11:
      return INT32_MAX;  // The widest pitch.
    case 13:
      return 1'410'000;  // The clock, in kHz.
    case 14:
      return 512;  // Texture alignment.
    case 16:
      return self.sm_count(gpu);
    case 18:
      return self.machine.choice(Knob::unified, gpu) == "integrated";
    case 20:
      return static_cast<int>(self.machine.get(Knob::compute_mode, gpu));
    case 33:
      return static_cast<int>(self.machine.pci_bus(gpu));
    case 36:
      return 1'215'000;  // The memory's clock, in kHz.
    case 37:
      return 5120;  // Its bus, in bits.
    case 38:
      return 40 << 20;  // The L2 cache.
    case 39:
      return kThreadsOnSm;
    case 40:
      return 3;  // Copy engines.
    case 75:
      return static_cast<int>(self.machine.get(Knob::capability, gpu) / 10);
    case 76:
      return static_cast<int>(self.machine.get(Knob::capability, gpu) % 10);
    case 81:
      return kSharedMemoryOnSm;
    case 97:
      return kOptInSharedMemoryInBlock;
    case 106:
      return kBlocksOnSm;
    // Copies beside kernels, mapped host memory, concurrent kernels, unified addresses, stream
    // priorities, managed memory, preemption, cooperative launches, registered host memory, virtual
    // memory and its export, and both kinds of waiting for a value.
    case 15:
    case 19:
    case 31:
    case 41:
    case 78:
    case 83:
    case 90:
    case 95:
    case 96:
    case 99:
    case 102:
    case 103:
    case 122:
    case 123:
      return 1;
    case 115:
      return self.machine.get(Knob::driver_version) >= 11020;  // Memory pools.
    case 130:
      return self.machine.choice(Knob::unified, gpu) == "numa";
    case 133:
      require(self.machine.choice(Knob::mps_attribute, gpu) == "present");
      return self.account.parent != 0;
    default:
      require(which > 0 && which < 150);
      return 0;
  }
}

Result report_text(char* out, int size, int ordinal, std::string (*text)(int gpu)) {
  return call([&] {
    require(out != nullptr && size > 0);
    std::snprintf(out, size, "%s", text(process().gpu(ordinal)).c_str());
  });
}

}  // namespace

ENTRY(cuDeviceGetCount, 2000, (int* out)) {
  return report(out, [] { return process().gpus.size(); });
}

ENTRY(cuDeviceGet, 2000, (int* out, int ordinal)) {
  return report(out, [&] { return process().ordinal(process().gpu(ordinal)); });
}

ENTRY(cuDeviceGetName, 2000, (char* out, int size, int ordinal)) {
  return report_text(out, size, ordinal, [](int gpu) { return process().machine.name(gpu); });
}

ENTRY(cuDeviceGetPCIBusId, 4010, (char* out, int size, int ordinal)) {
  return report_text(out, size, ordinal,
                     [](int gpu) { return process().machine.pci_bus_id(gpu, 4); });
}

ENTRY(cuDeviceGetByPCIBusId, 4010, (int* out, const char* id)) {
  return report(out, [&] {
    for (const int gpu : process().gpus) {
      for (const int digits : {4, 8}) {
        if (strcasecmp(&at(id), process().machine.pci_bus_id(gpu, digits).c_str()) == 0) {
          return process().ordinal(gpu);
        }
      }
    }
    fail(kInvalidDevice);
  });
}

using Uuid = std::array<uint8_t, 16>;

ENTRY(cuDeviceGetUuid, 9020, (Uuid * out, int ordinal)) {
  return report(out, [&] {
    const Machine& machine = process().machine;
    const int gpu = process().gpu(ordinal);
    const bool gives_parent = machine.choice(Knob::mig_old_uuid, gpu) == "parent";
    return machine.uuid_bytes(gives_parent ? machine.board_of(gpu) : gpu);
  });
}

ENTRY(cuDeviceGetUuid_v2, 11040, (Uuid * out, int ordinal)) {
  return report(out, [&] { return process().machine.uuid_bytes(process().gpu(ordinal)); });
}

ENTRY(cuDeviceTotalMem_v2, 3020, (size_t * out, int ordinal)) {
  return report(out, [&] { return process().machine.usable(process().gpu(ordinal)); });
}

ENTRY(cuDeviceTotalMem, 2000, (unsigned* out, int ordinal)) {
  return report(out, [&] { return narrow(process().machine.usable(process().gpu(ordinal))); });
}

ENTRY(cuDeviceGetAttribute, 2000, (int* out, int which, int ordinal)) {
  return report(out, [&] { return attribute(which, process().gpu(ordinal)); });
}

ENTRY(cuDeviceComputeCapability, 2000, (int* major, int* minor, int ordinal)) {
  return call([&] {
    at(major) = attribute(75, process().gpu(ordinal));
    at(minor) = attribute(76, process().gpu(ordinal));
  });
}

// As on a node with NVLink, any GPU can reach any other.
ENTRY(cuDeviceCanAccessPeer, 4000, (int* out, int ordinal, int peer)) {
  return report(out, [&] { return process().gpu(ordinal) != process().gpu(peer); });
}

}  // namespace sim::cuda
