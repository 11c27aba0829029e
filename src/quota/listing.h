// What the library asks NVML about a GPU, which it finds by UUID. Errno is left alone.
#pragma once

#include <optional>

#include "abi/nvml.h"
#include "quota/runtime.h"

namespace gpuslice::quota {

struct ListedProcess {
  std::uint32_t pid;
  std::optional<std::uint64_t> bytes;
  bool is_mps_client;
  bool is_repeated;  // One list has the PID more than once, each time with the same figure.
};

// The processes on one GPU, each PID once. Empty if NVML is missing, fails, or has no such GPU.
struct Listing {
  Buffer<ListedProcess> processes;
  bool knows_mps_clients = false;

  const ListedProcess* find(std::uint32_t pid) const;
};

// Reads one of NVML's arrays in full. `ask(count, records)` makes the call.
template <typename Record, typename Ask>
nvmlReturn_t fetch_records(Buffer<Record>& records, Ask ask) {
  unsigned count = 0;
  for (int attempt = 0; attempt < 8; ++attempt) {
    records = Buffer<Record>(count + 128);  // More may arrive between two calls.
    if (records.empty()) break;
    count = records.size();
    const nvmlReturn_t result = ask(&count, records.begin());
    records.truncate(count);
    if (result != NVML_ERROR_INSUFFICIENT_SIZE) return result;
  }
  return NVML_ERROR_UNKNOWN;
}

// Returns whether NVML is up. The rest call it if need be.
bool start_nvml();

enum class Lists { kCompute, kMps, kBoth };

// Each list takes milliseconds, and holds up the driver for every process on the machine.
Listing list_processes(const char* uuid, Lists lists);

// By everybody. This takes microseconds.
std::optional<std::uint64_t> memory_in_use(const char* uuid);

// The number of CUDA cores on the whole GPU.
std::optional<unsigned> count_cores(const char* uuid);

}  // namespace gpuslice::quota
