#include "quota/listing.h"

#include <algorithm>

#include "ledger/layout.h"
#include "quota/real.h"

namespace gpuslice::quota {
namespace {

constinit std::atomic<bool> has_nvml = false;

// If NVML is down, whether it never started or the program shut it down once too often, this starts
// it again.
std::optional<nvmlDevice_t> find_device(const char* uuid) {
  nvmlDevice_t device = nullptr;
  const auto find = [&] {
    return start_nvml() ? REAL(nvmlDeviceGetHandleByUUID)(uuid, &device) : NVML_ERROR_UNKNOWN;
  };
  nvmlReturn_t result = find();
  if (result == NVML_ERROR_UNINITIALIZED) {
    has_nvml = false;
    result = find();
  }
  return result == NVML_SUCCESS ? std::optional(device) : std::nullopt;
}

// The original calls give all that is needed. The records of the later ones have changed size under
// one name, in drivers 535.43 to 535.86: test_the_process_is_found_whatever_the_size_of_v3_records.
using ListFunction = decltype(&nvmlDeviceGetComputeRunningProcesses);

std::optional<Buffer<nvmlProcessInfo_v1_t>> fetch(nvmlDevice_t device, ListFunction list) {
  Buffer<nvmlProcessInfo_v1_t> processes;
  const auto ask = [=](unsigned* count, nvmlProcessInfo_v1_t* records) {
    return list(device, count, records);
  };
  if (fetch_records(processes, ask) != NVML_SUCCESS) return std::nullopt;
  return processes;
}

}  // namespace

const ListedProcess* Listing::find(std::uint32_t pid) const {
  const auto* found = std::ranges::find(processes, pid, &ListedProcess::pid);
  return found != processes.end() ? found : nullptr;
}

// NVML counts its users, so ours does not disturb the program's.
bool start_nvml() {
  if (!has_nvml && REAL(nvmlInit_v2)() == NVML_SUCCESS) has_nvml = true;
  return has_nvml;
}

Listing list_processes(const char* uuid, Lists lists) {
  const KeepErrno keep;
  const std::optional<nvmlDevice_t> device = find_device(uuid);
  if (!device) return {};
  auto plain = lists != Lists::kMps ? fetch(*device, REAL(nvmlDeviceGetComputeRunningProcesses))
                                    : Buffer<nvmlProcessInfo_v1_t>();
  if (!plain) return {};
  auto clients = lists != Lists::kCompute
                     ? fetch(*device, REAL(nvmlDeviceGetMPSComputeRunningProcesses))
                     : std::nullopt;

  Listing listing{Buffer<ListedProcess>(plain->size() + (clients ? clients->size() : 0)),
                  clients.has_value()};
  if (listing.processes.empty()) return listing;
  ListedProcess* end = listing.processes.begin();
  const auto add = [&](const Buffer<nvmlProcessInfo_v1_t>& infos, bool are_clients) {
    for (const nvmlProcessInfo_v1_t& info : infos) {
      // An MPS client is usually in both lists.
      ListedProcess* process =
          std::ranges::find(listing.processes.begin(), end, info.pid, &ListedProcess::pid);
      if (process == end) {
        const bool is_known = info.usedGpuMemory <= ledger::kMaxBytes;
        *end++ = {
            .pid = info.pid,
            .bytes = is_known ? std::optional<std::uint64_t>(info.usedGpuMemory) : std::nullopt,
            .is_mps_client = are_clients};
      }
      process->is_repeated |= std::ranges::count(infos, info.pid, &nvmlProcessInfo_v1_t::pid) > 1;
    }
  };
  if (clients) add(*clients, true);
  add(*plain, false);
  listing.processes.truncate(end - listing.processes.begin());
  return listing;
}

// Where there is a second version, the first calls it through the loader, and so would come back to
// this library's hook with the process's lock held (drivers 535 and 550).
std::optional<std::uint64_t> memory_in_use(const char* uuid) {
  const KeepErrno keep;
  const std::optional<nvmlDevice_t> device = find_device(uuid);
  if (!device) return std::nullopt;
  if (REAL_FUNCTION(nvmlDeviceGetMemoryInfo_v2)::is_resolved()) {
    nvmlMemory_v2_t memory{.version = nvmlMemory_v2};
    if (REAL(nvmlDeviceGetMemoryInfo_v2)(*device, &memory) != NVML_SUCCESS) return std::nullopt;
    return memory.used;
  }
  nvmlMemory_t memory{};
  if (REAL(nvmlDeviceGetMemoryInfo)(*device, &memory) != NVML_SUCCESS) return std::nullopt;
  return memory.used;
}

std::optional<unsigned> count_cores(const char* uuid) {
  const KeepErrno keep;
  const std::optional<nvmlDevice_t> device = find_device(uuid);
  unsigned cores = 0;
  if (!device || REAL(nvmlDeviceGetNumGpuCores)(*device, &cores) != NVML_SUCCESS) {
    return std::nullopt;
  }
  return cores;
}

}  // namespace gpuslice::quota
