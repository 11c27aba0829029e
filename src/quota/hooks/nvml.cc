// NVML. In a slice it shows what a container with only the slice's GPUs would see; under HAMi's
// variables only the memory figures change. None of this needs CUDA, or takes a slot in the ledger.

#include <cstring>

#include "quota/process.h"

namespace gpuslice::quota {
namespace {

using NvmlUuid = ledger::Text<NVML_DEVICE_UUID_V2_BUFFER_SIZE>;

enum class When { kInSlice, kLimited };

// The frame of a hook: runs `limited(terms)` when it says, and otherwise `plain()`.
template <typename Plain, typename Limited>
nvmlReturn_t with_terms(When when, Plain plain, Limited limited) {
  if (source.open() != CUDA_SUCCESS) return NVML_ERROR_UNKNOWN;
  if (source.origin() == Origin::kNone ||
      (when == When::kInSlice && source.origin() != Origin::kSlice)) {
    return plain();
  }
  if (Process* process = Process::running()) return limited(process->terms.get());
  ledger::Terms terms;
  return source.read_terms(terms) == CUDA_SUCCESS ? limited(terms) : NVML_ERROR_UNKNOWN;
}

NvmlUuid uuid_of(nvmlDevice_t device) {
  NvmlUuid uuid{};
  REAL(nvmlDeviceGetUUID)(device, uuid.data(), uuid.size());
  return uuid;
}

std::optional<unsigned> index_in(const ledger::Terms& terms, const NvmlUuid& uuid) {
  for (unsigned index = 0; index < terms.gpu_count; ++index) {
    if (std::strcmp(terms.gpus[index].uuid.data(), uuid.data()) == 0) return index;
  }
  return std::nullopt;
}

nvmlReturn_t get_count(decltype(&nvmlDeviceGetCount) real, unsigned* count) {
  return with_terms(
      When::kInSlice, [=] { return real(count); },
      [=](const ledger::Terms& terms) {
        const nvmlReturn_t result = real(count);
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
        return REAL(nvmlDeviceGetHandleByUUID)(terms.gpus[index].uuid.data(), device);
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
        if (result != NVML_SUCCESS || index_in(terms, uuid_of(*device))) return result;
        *device = nullptr;
        return NVML_ERROR_NOT_FOUND;
      });
}

// HAMi's limits go by CUDA ordinal, and starting CUDA to learn them would break a later fork. So
// this takes CUDA's order to be NVML's.
std::optional<std::size_t> guess_ordinal(const NvmlUuid& uuid) {
  std::array<ledger::GpuTerms, ledger::kMaxGpus> machine{};
  std::size_t count = 0;
  for (nvmlDevice_t device = nullptr; count < machine.size() && REAL(nvmlDeviceGetHandleByIndex_v2)(
                                                                    count, &device) == NVML_SUCCESS;
       ++count) {
    std::copy_n(uuid_of(device).begin(), machine[count].uuid.size() - 1,
                machine[count].uuid.begin());
  }
  const Selection selection = select_gpus(std::getenv(kVisibleDevices), {machine.data(), count});
  for (std::size_t ordinal = 0; ordinal < selection.count; ++ordinal) {
    if (std::strcmp(machine[selection.indices[ordinal]].uuid.data(), uuid.data()) == 0) {
      return ordinal;
    }
  }
  return std::nullopt;
}

struct Figures {
  std::uint64_t limit = ledger::kUncapped;
  std::uint64_t used = 0;
};

Figures figures_without_cuda(const ledger::Terms& terms, const NvmlUuid& uuid) {
  ledger::View& view = source.view();
  const auto used = [&](std::size_t record) {
    return view.tally_others(record, ledger::Scrutiny::kLocks).bytes;
  };
  if (source.origin() == Origin::kSlice) {
    const std::optional<unsigned> index = index_in(terms, uuid);
    return index ? Figures{terms.gpus[*index].memory_limit, used(*index)} : Figures{};
  }
  // A process of the job that is using the GPU knows its limit better than a guess does.
  const std::optional<std::size_t> record = view.find_record(uuid.data());
  const std::uint64_t bytes = record ? used(*record) : 0;
  const std::uint64_t known =
      record && bytes != 0 ? view.head().gpus[*record].memory_limit.load() : 0;
  const bool are_alike = std::ranges::count(terms.gpus, terms.gpus[0].memory_limit,
                                            &ledger::GpuTerms::memory_limit) == ledger::kMaxGpus;
  if (are_alike) return {terms.gpus[0].memory_limit, bytes};
  if (known != 0) return {known, bytes};
  const std::optional<std::size_t> ordinal = guess_ordinal(uuid);
  return {ordinal ? terms.gpus[*ordinal].memory_limit : ledger::kUncapped, bytes};
}

Figures figures_of(const ledger::Terms& terms, const NvmlUuid& uuid) {
  Process* process = Process::running();
  if (process == nullptr) return figures_without_cuda(terms, uuid);
  for (Gpu& gpu : process->gpus()) {
    if (std::strcmp(gpu.terms().uuid.data(), uuid.data()) != 0) continue;
    return {gpu.is_capped() ? gpu.shown_size() : ledger::kUncapped,
            process->locked([&] { return gpu.job_total(); })};
  }
  return source.origin() == Origin::kSlice ? figures_without_cuda(terms, uuid) : Figures{};
}

template <typename Memory>
nvmlReturn_t get_memory(nvmlReturn_t (*real)(nvmlDevice_t, Memory*), nvmlDevice_t device,
                        Memory* memory) {
  return with_terms(
      When::kLimited, [=] { return real(device, memory); },
      [=](const ledger::Terms& terms) {
        const nvmlReturn_t result = real(device, memory);
        const Figures figures =
            result == NVML_SUCCESS ? figures_of(terms, uuid_of(device)) : Figures{};
        if (figures.limit == ledger::kUncapped) return result;
        memory->total = std::min<std::uint64_t>(memory->total, figures.limit);
        memory->used = std::min<std::uint64_t>(memory->total, figures.used);
        memory->free = memory->total - memory->used;
        if constexpr (requires { memory->reserved; }) memory->reserved = 0;
        return result;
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
    const std::optional<unsigned> own = index_in(terms, uuid_of(device));
    if (!own) return NVML_ERROR_INVALID_ARGUMENT;
    *index = *own;
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  return get_memory(REAL(nvmlDeviceGetMemoryInfo), device, memory);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  return get_memory(REAL(nvmlDeviceGetMemoryInfo_v2), device, memory);
}
