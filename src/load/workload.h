#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "base/units.h"

namespace gpuslice::load {

enum class Launch : uint8_t { kPlain, kExtended, kCooperative, kGraph };

struct Workload {
  int device = 0;
  Bytes memory = 0;
  // Launching ends at whichever of these comes first.
  std::optional<int64_t> kernels;
  std::optional<std::chrono::nanoseconds> duration;
  std::chrono::nanoseconds kernel_time = std::chrono::milliseconds(1);
  unsigned blocks = 1;
  Launch launch = Launch::kPlain;
  bool per_thread_stream = false;
  std::chrono::nanoseconds pause{};  // With the GPU idle, after each batch.
  int64_t batch = 1;
  std::chrono::nanoseconds host_time{};  // Of work on the host, before each launch.
  std::chrono::nanoseconds period{};     // Batches arrive about this often, as requests do.
  bool steps = false;                    // Wait for each batch, and say when it began and ended.
  bool progress = false;
  bool verifies = false;  // Fill the memory, wait for SIGUSR1, and see that it is unchanged.
};

// Prints what it sees and does. Throws an Error that names the first CUDA call to fail.
void run(const Workload& workload);

}  // namespace gpuslice::load
