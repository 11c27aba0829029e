// How a process comes to be a Process: what happens around the driver's cuInit.

#include <pthread.h>

#include <cstdio>
#include <cstring>

#include "quota/hami.h"
#include "quota/log.h"
#include "quota/own_mps.h"
#include "quota/pace/pacer.h"
#include "quota/process.h"
#include "quota/suspend/mover.h"

namespace gpuslice::quota {
namespace {

using Uuid = decltype(ledger::GpuTerms::uuid);

constexpr std::size_t kPrefixSize = 3;  // "GPU" or "MIG", which CUDA does not tell us

// Once the driver has started it cannot be stopped, so what was decided then stands.
struct Outcome {
  Lock lock;
  std::atomic<pthread_t> starter = 0;  // the thread that holds the lock
  std::atomic<bool> is_unlimited = false;
  std::atomic<CUresult> failure = CUDA_SUCCESS;
  CUresult reported_mps_error = CUDA_SUCCESS;
  bool has_named_ignored = false;
};

constinit Outcome outcome;

// The second version, from CUDA 11.4, gives a MIG instance's UUID where the first gives its
// parent's.
Uuid uuid_of(CUdevice device) {
  CUuuid first{};
  if (REAL(cuDeviceGetUuid)(&first, device) != CUDA_SUCCESS) return {};
  CUuuid binary = first;
  if (REAL_FUNCTION(cuDeviceGetUuid_v2)::is_resolved()) REAL(cuDeviceGetUuid_v2)(&binary, device);
  Uuid text = std::memcmp(&binary, &first, sizeof first) == 0 ? Uuid{"GPU"} : Uuid{"MIG"};
  std::size_t size = kPrefixSize;
  for (std::size_t byte = 0; byte < sizeof binary.bytes; ++byte) {
    const bool begins_group = byte == 0 || (byte >= 4 && byte <= 10 && byte % 2 == 0);
    size += std::snprintf(&text[size], text.size() - size, begins_group ? "-%02x" : "%02x",
                          static_cast<unsigned char>(binary.bytes[byte]));
  }
  return text;
}

// The driver must show exactly the GPUs that it was asked to.
CUresult check_gpus(const ledger::Terms& terms, const Selection& selection, std::size_t count) {
  for (std::size_t ordinal = 0; ordinal < std::max(count, selection.count); ++ordinal) {
    const Uuid found = ordinal < count ? uuid_of(static_cast<CUdevice>(ordinal)) : Uuid{"missing"};
    const char* wanted =
        ordinal < selection.count ? terms.gpus[selection.indices[ordinal]].uuid.data() : "none";
    if (std::strcmp(found.data() + kPrefixSize, wanted + kPrefixSize) == 0) continue;
    log(Level::kError,
        "CUDA device %zu is %s, but in slice \"%s\" it should be %s; check that the GPU is "
        "available here, and that nothing starts CUDA without going through the preloaded library",
        ordinal, found.data(), terms.name.data(), wanted);
    return CUDA_ERROR_INVALID_DEVICE;
  }
  return CUDA_SUCCESS;
}

// Under HAMi's variables the job's GPUs are whatever the driver shows. Finds the record of each.
CUresult enrol_gpus(ledger::Terms& terms, std::size_t count, Selection& records) {
  for (std::size_t ordinal = 0; ordinal < count; ++ordinal) {
    const Uuid uuid = uuid_of(static_cast<CUdevice>(ordinal));
    const auto record =
        ordinal < ledger::kMaxGpus ? source.view().record_for(uuid.data()) : std::nullopt;
    if (!record) {
      log(Level::kError,
          "the ledger %s has no room for %s: it holds %zu GPUs; narrow %s, or use a new file",
          source.view().path(), uuid.data(), ledger::kMaxGpus, kVisibleDevices);
      return CUDA_ERROR_DEVICE_UNAVAILABLE;
    }
    terms.gpus[ordinal].uuid = uuid;
    records.indices[ordinal] = *record;
    source.view().head().gpus[*record].memory_limit = terms.gpus[ordinal].memory_limit;
  }
  terms.gpu_count = count;
  return CUDA_SUCCESS;
}

// clang-format off
#define GPUSLICE_CALLED_UNDER_A_LOCK(X) \
  X(cuCtxCreate) X(cuCtxCreate_v2) X(cuCtxCreate_v3) X(cuCtxCreate_v4) X(cuCtxDestroy) \
  X(cuCtxDestroy_v2) X(cuCtxDetach) X(cuCtxGetDevice) X(cuCtxPopCurrent_v2) \
  X(cuCtxPushCurrent_v2) X(cuDeviceGetAttribute) X(cuDeviceGetCount) \
  X(cuDeviceGetDefaultMemPool) X(cuDeviceGetGraphMemAttribute) X(cuDeviceGetUuid) \
  X(cuDeviceGetUuid_v2) \
  X(cuDevicePrimaryCtxGetState) X(cuDevicePrimaryCtxRelease) X(cuDevicePrimaryCtxRelease_v2) \
  X(cuDevicePrimaryCtxReset) X(cuDevicePrimaryCtxReset_v2) X(cuDevicePrimaryCtxRetain) \
  X(cuDeviceTotalMem_v2) X(cuEventCreate) X(cuEventDestroy_v2) X(cuEventElapsedTime) \
  X(cuEventQuery) X(cuGreenCtxCreate) X(cuGreenCtxDestroy) X(cuMemPoolGetAttribute) \
  X(cuMemPoolTrimTo) X(cuThreadExchangeStreamCaptureMode) \
  X(nvmlDeviceGetComputeRunningProcesses) X(nvmlDeviceGetHandleByUUID) \
  X(nvmlDeviceGetMPSComputeRunningProcesses) X(nvmlDeviceGetNumGpuCores) \
  X(nvmlDeviceGetMemoryInfo) X(nvmlDeviceGetMemoryInfo_v2)
// clang-format on

// Finding a function takes the loader's lock, which another thread may hold while a library's
// constructor waits for one of ours.
void resolve_in_advance() {
#define GPUSLICE_RESOLVE(function) REAL_FUNCTION(function)::resolve();
  GPUSLICE_RESOLVE(cuInit)
  if (source.origin() == Origin::kNone) return;
  GPUSLICE_CALLED_UNDER_A_LOCK(GPUSLICE_RESOLVE)
}

CUresult start_driver(const ledger::Terms& terms, const Selection& selection, unsigned flags) {
  if (source.origin() == Origin::kHami) return REAL(cuInit)(flags);
  const DriverEnvironment environment(terms, selection, choose_pipe_directory(terms));
  if (!environment.is_in_force()) return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult result = REAL(cuInit)(flags);
  if (terms.mode == ledger::Mode::kOverlap && is_mps_error(result) &&
      std::exchange(outcome.reported_mps_error, result) != result) {
    report_mps_failure(terms, result);
  }
  return result;
}

}  // namespace

CUresult Process::start(unsigned flags) {
  // A profiler that the driver loads as it starts may come back here on the same thread.
  if (running() != nullptr || outcome.is_unlimited || outcome.starter == pthread_self()) {
    return REAL(cuInit)(flags);
  }
  const KeepErrno keep;
  static constinit std::atomic<bool> follows_forks = false;
  if (!follows_forks.exchange(true)) {
    pthread_atfork(nullptr, nullptr, [] {
      outcome.starter = 0;
      outcome.lock.unlock();
      running_ = nullptr;
      pace::forked();
      mover::forked();
    });
  }

  if (const CUresult error = source.open()) return error;
  resolve_in_advance();
  outcome.lock.lock();
  outcome.starter = pthread_self();
  const CUresult result = start_once(flags);
  outcome.starter = 0;
  outcome.lock.unlock();
  if (running() == nullptr) return result;
  // These use the loader too, so not under a lock.
  mover::start(running()->terms.get());
  start_nvml();
  return result;
}

CUresult Process::start_once(unsigned flags) {
  if (outcome.failure != CUDA_SUCCESS) return outcome.failure;
  if (running() != nullptr) return REAL(cuInit)(flags);
  if (!std::exchange(outcome.has_named_ignored, true)) {
    hami::name_ignored(source.origin() == Origin::kSlice);
  }
  if (source.origin() == Origin::kNone) {
    const CUresult result = REAL(cuInit)(flags);
    outcome.is_unlimited = result == CUDA_SUCCESS;
    return result;
  }

  ledger::Terms terms;
  if (const CUresult error = source.read_terms(terms)) return error;
  // Before it joins, so that whoever finds it there finds its limits too.
  if (source.origin() == Origin::kHami) hami::leave_limits(source.view(), terms);
  if (const CUresult error = source.join()) return error;
  mover::await_room(terms);
  const Selection selection = select_own_gpus(terms);
  CUresult result = start_driver(terms, selection, flags);
  if (result == CUDA_SUCCESS) outcome.failure = result = establish(terms, selection);
  if (result != CUDA_SUCCESS) source.leave();
  return result;
}

CUresult Process::start_late() {
  int count = 0;
  if (outcome.is_unlimited || REAL(cuDeviceGetCount)(&count) != CUDA_SUCCESS) return CUDA_SUCCESS;
  return start(0);
}

CUresult Process::establish(ledger::Terms& terms, const Selection& selection) {
  int found = 0;
  if (const CUresult error = REAL(cuDeviceGetCount)(&found)) return error;
  const auto count = static_cast<std::size_t>(found);
  const bool in_slice = source.origin() == Origin::kSlice;
  Selection records = selection;
  if (const CUresult error =
          in_slice ? check_gpus(terms, selection, count) : enrol_gpus(terms, count, records)) {
    return error;
  }

  const bool overlap = terms.mode == ledger::Mode::kOverlap && count != 0;
  const Attachment attachment =
      overlap ? judge_attachment(terms, 0, terms.gpus[selection.indices[0]].uuid.data())
              : Attachment::kAttached;
  if (attachment == Attachment::kDetached) return report_mps_failure(terms, CUDA_SUCCESS);

  Process* process = make<Process>(terms);
  Gpu* gpus = allocate<Gpu>(count + 1);
  if (process == nullptr || gpus == nullptr) {
    deallocate(process);
    deallocate(gpus);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  for (CUdevice device = 0; device < found; ++device) {
    std::size_t size = ledger::kMaxBytes;
    REAL(cuDeviceTotalMem_v2)(&size, device);
    const std::size_t record = records.indices[device];
    new (&gpus[device]) Gpu(device, in_slice ? record : device, record, size, process->terms,
                            process->identity_, overlap || is_mps_enabled(device));
  }
  process->gpus_ = gpus;
  process->gpu_count_ = count;
  process->attachment_ = attachment;

  source.view().settle();
  running_ = process;
  launch_gate.unpaced = UINT64_MAX;
  launch_gate.generation = &source.view().head().generation;
  pace::started(*process);
  return CUDA_SUCCESS;
}

}  // namespace gpuslice::quota
