// NVML's GPUs and their memory. A slice is shown what a container with only its GPUs would see;
// under HAMi's variables the GPUs keep their numbers.

#include "quota/shown.h"

namespace gpuslice::quota {
namespace {

// The original call counts by asking for every index, which comes back to the hook below, and fails
// if one is refused (drivers 535 and 550). So in a slice only the second version is asked.
nvmlReturn_t get_count(decltype(&nvmlDeviceGetCount) real, unsigned* count) {
  return with_terms(
      When::kInSlice, [=] { return real(count); },
      [=](const ledger::Terms& terms) {
        const nvmlReturn_t result = REAL(nvmlDeviceGetCount_v2)(count);
        if (result == NVML_SUCCESS) *count = terms.gpu_count;
        return result;
      });
}

nvmlReturn_t get_by_index(decltype(&nvmlDeviceGetHandleByIndex) real, unsigned index,
                          nvmlDevice_t* device) {
  return with_terms(
      When::kInSlice, [=] { return real(index, device); },
      [=](const ledger::Terms& terms) {
        if (index >= terms.gpu_count) {
          return real(UINT_MAX, device);  // For the error of its choice.
        }
        const char* uuid = terms.gpus[index].uuid.data();
        const nvmlReturn_t result = REAL(nvmlDeviceGetHandleByUUID)(uuid, device);
        if (result != NVML_SUCCESS || !ledger::is_instance(uuid)) return result;
        return REAL(nvmlDeviceGetDeviceHandleFromMigDeviceHandle)(*device, device);
      });
}

// A handle outside the slice would have no index, and NCCL looks devices up by theirs.
template <typename Name>
nvmlReturn_t get_by_name(nvmlReturn_t (*real)(Name, nvmlDevice_t*), Name name,
                         nvmlDevice_t* device) {
  return with_terms(
      When::kInSlice, [=] { return real(name, device); },
      [=](const ledger::Terms& terms) {
        const nvmlReturn_t result = real(name, device);
        if (result != NVML_SUCCESS || index_in(terms, nvml_uuid(own_device(terms, *device))))
          return result;
        *device = nullptr;
        return NVML_ERROR_NOT_FOUND;
      });
}

// As Gpu::understates_free_memory(), which needs CUDA.
bool is_numa_node(nvmlDevice_t device) {
  unsigned node = 0;
  return REAL(nvmlDeviceGetNumaNodeId)(device, &node) == NVML_SUCCESS;
}

template <typename Memory>
nvmlReturn_t get_memory(nvmlReturn_t (*real)(nvmlDevice_t, Memory*), nvmlDevice_t device,
                        Memory* memory) {
  return with_terms(
      When::kLimited, [=] { return real(device, memory); },
      [=](const ledger::Terms& terms) {
        nvmlDevice_t own = own_device(terms, device);
        const nvmlReturn_t result = real(own, memory);
        // An integrated GPU has no figures, but a slice of one does.
        const bool has_none = result == NVML_ERROR_NOT_SUPPORTED && memory != nullptr;
        const auto share = result == NVML_SUCCESS || has_none ? share_of(terms, own) : std::nullopt;
        if (!share) return result;
        if (has_none) memory->total = memory->free = share->cap;
        const std::uint64_t total = std::min<std::uint64_t>(memory->total, share->cap);
        const std::uint64_t used = std::min(total, share->used());
        memory->total = total;
        if (memory->free > total - used ||
            (source.origin() == Origin::kSlice && is_numa_node(own))) {
          memory->free = total - used;
        }
        // Room that the card does not have is neither free nor the job's. The first version counts
        // what is reserved as used.
        if constexpr (requires { memory->reserved; }) {
          memory->used = used;
          memory->reserved = total - used - memory->free;
        } else {
          memory->used = total - memory->free;
        }
        return NVML_SUCCESS;
      });
}

}  // namespace
}  // namespace gpuslice::quota

using namespace gpuslice::quota;

nvmlReturn_t nvmlDeviceGetCount(unsigned* count) {
  return get_count(REAL(nvmlDeviceGetCount), count);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  return get_count(REAL(nvmlDeviceGetCount_v2), count);
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t* device) {
  return get_by_index(REAL(nvmlDeviceGetHandleByIndex), index, device);
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  return get_by_index(REAL(nvmlDeviceGetHandleByIndex_v2), index, device);
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char* bus_id, nvmlDevice_t* device) {
  return get_by_name(REAL(nvmlDeviceGetHandleByPciBusId), bus_id, device);
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, nvmlDevice_t* device) {
  return get_by_name(REAL(nvmlDeviceGetHandleByPciBusId_v2), bus_id, device);
}

nvmlReturn_t nvmlDeviceGetHandleBySerial(const char* serial, nvmlDevice_t* device) {
  return get_by_name(REAL(nvmlDeviceGetHandleBySerial), serial, device);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  return get_by_name(REAL(nvmlDeviceGetHandleByUUID), uuid, device);
}

nvmlReturn_t nvmlDeviceGetHandleByUUIDV(const void* uuid, nvmlDevice_t* device) {
  return get_by_name(REAL(nvmlDeviceGetHandleByUUIDV), uuid, device);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned* index) {
  const auto ask = [=] { return REAL(nvmlDeviceGetIndex)(device, index); };
  return with_terms(When::kInSlice, ask, [=](const gpuslice::ledger::Terms& terms) {
    if (const nvmlReturn_t error = ask()) return error;
    const std::optional<unsigned> own = index_in(terms, nvml_uuid(own_device(terms, device)));
    if (!own) return NVML_ERROR_INVALID_ARGUMENT;
    *index = *own;
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t parent, unsigned index,
                                                 nvmlDevice_t* instance) {
  const nvmlReturn_t result = REAL(nvmlDeviceGetMigDeviceHandleByIndex)(parent, index, instance);
  nvmlDevice_t own = own_device(parent);
  if (own == parent || instance == nullptr || result == NVML_ERROR_INVALID_ARGUMENT) return result;
  *instance = index == 0 ? own : nullptr;
  return index == 0 ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  return get_memory(REAL(nvmlDeviceGetMemoryInfo), device, memory);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  return get_memory(REAL(nvmlDeviceGetMemoryInfo_v2), device, memory);
}
