// What passes over a simulated MPS daemon's sockets. NVIDIA's own protocol is private.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "machine/machine.h"

namespace sim {

// The first packet on a connection. A front end is greeted or dropped, and then sends commands, one
// a packet.
struct MpsHello {
  AccountId client;  // 0 from a front end.
};

// Bytes by GPU, where 0 is no limit.
using MemoryLimits = std::array<uint64_t, kMaxDevices>;

// The answer to a client, once a server is ready for it.
struct MpsWelcome {
  int error;  // A CUresult.
  AccountId server;
  double thread_percentage;
  MemoryLimits memory_limits;
  int gpu_count;
  std::array<int, kMaxDevices> gpus;
};

// The default is inside the machine, so that nothing simulated ever reaches a real daemon.
inline std::string mps_pipe_directory() {
  return variable("CUDA_MPS_PIPE_DIRECTORY", Machine::directory() + "/tmp/nvidia-mps");
}

// CUDA_MPS_ACTIVE_THREAD_PERCENTAGE, or 100.
double thread_percentage_variable();

struct LimitsVariable {
  MemoryLimits limits{};
  bool names_unseen_gpu = false;
};
// CUDA_MPS_PINNED_DEVICE_MEM_LIMIT, for a process that sees `gpus`.
LimitsVariable memory_limits_variable(const Machine& machine, const std::vector<int>& gpus);

}  // namespace sim
