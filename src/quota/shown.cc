#include "quota/shown.h"

#include <cstring>

namespace gpuslice::quota {
namespace {

// HAMi's limits go by CUDA ordinal, and starting CUDA to learn them would break a later fork. So
// this takes CUDA's order to be NVML's.
std::optional<std::size_t> guess_ordinal(const NvmlUuid& uuid) {
  std::array<ledger::GpuTerms, ledger::kMaxGpus> machine{};
  std::size_t count = 0;
  for (nvmlDevice_t device = nullptr; count < machine.size() && REAL(nvmlDeviceGetHandleByIndex_v2)(
                                                                    count, &device) == NVML_SUCCESS;
       ++count) {
    std::copy_n(nvml_uuid(device).begin(), machine[count].uuid.size() - 1,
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

std::uint64_t cap_under_hami(const ledger::Terms& terms, const NvmlUuid& uuid, const Share& share) {
  const bool are_alike = std::ranges::count(terms.gpus, terms.gpus[0].memory_limit,
                                            &ledger::GpuTerms::memory_limit) == ledger::kMaxGpus;
  if (are_alike) return terms.gpus[0].memory_limit;
  // A process of the job that is using the GPU knows its limit better than a guess does.
  if (share.record && share.used() != 0) {
    if (const std::uint64_t known = source.view().head().gpus[*share.record].memory_limit) {
      return known;
    }
  }
  const std::optional<std::size_t> ordinal = guess_ordinal(uuid);
  return ordinal ? terms.gpus[*ordinal].memory_limit : ledger::kUncapped;
}

Share find_share(const ledger::Terms& terms, const NvmlUuid& uuid) {
  const bool in_slice = source.origin() == Origin::kSlice;
  Share share{.cap = ledger::kUncapped};
  if (in_slice) {
    share.record = index_in(terms, uuid);
  } else {
    share.record = source.view().find_record(uuid.data());
  }
  Process* process = Process::running();
  for (Gpu& gpu : process != nullptr ? process->gpus() : std::span<Gpu>()) {
    if (std::strcmp(gpu.terms().uuid.data(), uuid.data()) == 0) share.gpu = &gpu;
  }
  if (share.gpu != nullptr) {
    if (share.gpu->is_capped()) share.cap = share.gpu->shown_size();
  } else if (in_slice) {
    if (share.record) share.cap = cap_on(terms, *share.record);
  } else if (process == nullptr) {
    share.cap = cap_under_hami(terms, uuid, share);
  }
  return share;
}

}  // namespace

NvmlUuid nvml_uuid(nvmlDevice_t device) {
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

nvmlDevice_t own_device(const ledger::Terms& terms, nvmlDevice_t device) {
  const char* uuid = terms.gpus[0].uuid.data();  // A slice with an instance has nothing else.
  nvmlDevice_t instance = nullptr;
  nvmlDevice_t parent = nullptr;
  const bool is_parent =
      source.origin() == Origin::kSlice && ledger::is_instance(uuid) &&
      REAL(nvmlDeviceGetHandleByUUID)(uuid, &instance) == NVML_SUCCESS &&
      REAL(nvmlDeviceGetDeviceHandleFromMigDeviceHandle)(instance, &parent) == NVML_SUCCESS &&
      nvml_uuid(parent) == nvml_uuid(device);
  return is_parent ? instance : device;
}

nvmlDevice_t own_device(nvmlDevice_t device) {
  with_terms(
      When::kInSlice, [] { return NVML_SUCCESS; },
      [&](const ledger::Terms& terms) {
        device = own_device(terms, device);
        return NVML_SUCCESS;
      });
  return device;
}

std::uint64_t Share::used() const {
  if (gpu != nullptr) return Process::running()->locked([&] { return gpu->job_total(); });
  return record ? source.view().tally_others(*record, ledger::Scrutiny::kLocks).bytes : 0;
}

std::optional<Share> share_of(const ledger::Terms& terms, nvmlDevice_t device) {
  const NvmlUuid uuid = nvml_uuid(device);
  if (uuid[0] == '\0') return std::nullopt;  // The call itself will fail, in NVML's own words.
  const Share share = find_share(terms, uuid);
  return share.cap != ledger::kUncapped ? std::optional(share) : std::nullopt;
}

}  // namespace gpuslice::quota
