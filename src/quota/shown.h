// What the hooks of NVML share: whether the caller is limited, and to what on a given GPU. None of
// this needs CUDA, or takes a slot in the ledger.
#pragma once

#include "quota/process.h"

namespace gpuslice::quota {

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

NvmlUuid nvml_uuid(nvmlDevice_t device);
std::optional<unsigned> index_in(const ledger::Terms& terms, const NvmlUuid& uuid);

// A slice of a MIG instance is shown the instance's parent, as a container is, since only that
// answers most questions. This leads from the parent to the instance, and leaves other handles
// alone.
nvmlDevice_t own_device(const ledger::Terms& terms, nvmlDevice_t device);
nvmlDevice_t own_device(nvmlDevice_t device);

// The job's part of one GPU.
struct Share {
  std::uint64_t cap;
  std::optional<std::size_t> record;  // in the ledger; nothing if the job has never used the GPU
  Gpu* gpu;                           // null unless this process has started CUDA on it

  std::uint64_t used() const;
};

// Nothing for a GPU that has no cap, and so is shown as it is.
std::optional<Share> share_of(const ledger::Terms& terms, nvmlDevice_t device);

}  // namespace gpuslice::quota
