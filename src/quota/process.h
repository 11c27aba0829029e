// This process's part in a limited job, from its first successful cuInit until it dies or execs.
#pragma once

#include <span>

#include "quota/allocations.h"
#include "quota/environment.h"
#include "quota/gpu.h"
#include "quota/mps.h"
#include "quota/real.h"

namespace gpuslice::quota {

// Each is private to the hooks that use it.
struct Pool;
struct PhysicalMemory;
struct GraphNeeds;

struct Mapping {
  std::uint64_t bytes;
  PhysicalMemory* memory;  // null if it is not charged to this process
};

// A forked child abandons its parent's, locks and all, and makes its own if it starts CUDA.
class Process {
 public:
  // Null in a process that nothing limits, or that has not started CUDA. Never changes back.
  static Process* running() { return running_.load(std::memory_order_acquire); }

  // Starts the driver within the limits.
  static CUresult start(unsigned flags);

  // For a hook that finds no running job: starts one if the driver has been started behind our
  // back. An error means that the process is limited and cannot be held to it.
  [[gnu::cold]] static CUresult start_late();

  explicit Process(const ledger::Terms& first) : terms(first) {}

  // These need no lock.
  std::span<Gpu> gpus() const { return {gpus_, gpu_count_}; }
  Gpu* gpu(CUdevice device) const {
    return static_cast<std::size_t>(device) < gpu_count_ ? &gpus_[device] : nullptr;
  }
  Gpu* gpu(const CUmemLocation& location) const {
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? gpu(location.id) : nullptr;
  }
  Gpu* current_gpu() const;
  Gpu* gpu_of(CUstream stream) const;

  // Passes on a result of the driver's, and reports the first that says MPS has failed.
  CUresult watch(CUresult result) {
    if (is_mps_error(result)) [[unlikely]]
      report_once(result);
    return result;
  }

  // The driver may take memory on any GPU, now or when some kernel first runs.
  void expect_overhead();

  // The driver may give memory back at some synchronisation, and the job's other processes cannot
  // wait for this one's next allocation to learn of it.
  void expect_release() {
    expects_release_ = true;
    synchronisations_ = 0;
  }

  // Kernels have run, perhaps for the first time.
  void note_synchronised() {
    if (synchronisations_.load(std::memory_order_relaxed) < kWatchedSynchronisations) {
      count_synchronisation();
    }
  }

  struct Excess {
    Gpu* gpu = nullptr;
    std::uint64_t bytes = 0;
  };

  void measure_all();

  // The same, but usually quicker, around a call that makes the driver take memory. Returns a GPU
  // where that has broken the cap, if there is one.
  using Remainders = std::array<Gpu::Remainder, ledger::kMaxGpus>;
  Remainders begin_overhead();
  Excess measure_since(const Remainders& before, Code made);

  // Gpu's, for every GPU.
  void begin_release();
  void forget_code(std::uint64_t key);

  template <typename Step>
  auto locked(Step step) {
    const Locked locked(lock);
    return step();
  }

  // The rest need the lock.

  // `handle` is the calling thread's current context. Null if the driver does not accept it.
  Context* current_context(CUcontext handle) {
    Context* context = find_context(handle);
    return context != nullptr && context->is_charged ? context : adopt_context(handle);
  }

  Context* find_context(CUcontext handle) const {
    Context* context = handle != nullptr ? contexts_ : nullptr;
    while (context != nullptr && context->handle != handle) context = context->next;
    return context;
  }

  // The GPU's one record for its primary context, or a fresh record. Null if there is no memory.
  Context* obtain_context(Gpu& gpu, bool is_primary);

  // Charges a context that has just come to exist. After an error it is still charged, and the
  // caller must destroy it. `listed`, from before its creation, is null for one that no hook saw
  // being made.
  CUresult charge_context(Context& context, const Listing* listed);

  // The driver has destroyed the context.
  void refund_context(Context& context);

  LiveTerms terms;

  // Guards what follows and each Gpu. Never held while the driver allocates or waits for the GPU.
  Lock lock;
  Allocations allocations;
  Table<Pool*> pools;
  Table<Pool*> pooled_pointers;
  Table<PhysicalMemory*> physical_memory;
  Table<Mapping> mappings;
  Table<GraphNeeds*> graphs;
  Table<CUdevice> green_contexts;

  // Whether any of `pools` or `graphs` has ever been charged; to be read without the lock.
  std::atomic<bool> has_pools = false;
  std::atomic<bool> has_graph_memory = false;

  // One for each GPU, held while a context is created or destroyed there. Taken before `lock`.
  std::array<Lock, ledger::kMaxGpus> context_locks;

 private:
  static constexpr unsigned kWatchedSynchronisations = 1024;

  static CUresult start_once(unsigned flags);
  static CUresult establish(ledger::Terms& terms, const Selection& selection);
  [[gnu::cold]] Context* adopt_context(CUcontext handle);
  void count_synchronisation();
  [[gnu::cold]] void report_once(CUresult error);

  static inline constinit std::atomic<Process*> running_ = nullptr;

  Gpu* gpus_ = nullptr;  // by CUDA ordinal
  std::size_t gpu_count_ = 0;
  Identity identity_;
  Attachment attachment_ = Attachment::kAttached;
  Context* contexts_ = nullptr;
  std::atomic<unsigned> synchronisations_ = 0;  // since overhead was last expected
  std::atomic<bool> expects_release_ = false;
  std::atomic<bool> has_reported_mps_ = false;
};

// The frame of a hook: runs `limited(job)` in a limited process, and `plain()` in any other.
template <typename Plain, typename Limited>
CUresult with_process(Plain plain, Limited limited) {
  if (Process::running() == nullptr) [[unlikely]] {
    if (const CUresult error = Process::start_late()) return error;
  }
  Process* process = Process::running();
  return process != nullptr ? process->watch(limited(*process)) : plain();
}

// For a call that takes no memory, and so must reach the driver even if the job could not start.
template <typename Plain, typename Limited>
CUresult if_running(Plain plain, Limited limited) {
  Process* process = Process::running();
  return process != nullptr ? process->watch(limited(*process)) : plain();
}

// Makes a call for which the driver takes memory without saying how much. If that turns out not to
// fit, calls `undo()` and refuses it. After the call, `made()` gives the Code that it made.
template <typename Call, typename Made, typename Undo>
CUresult admit_overhead(Process& process, const char* purpose, Call call, Made made, Undo undo) {
  const Process::Remainders before = process.begin_overhead();
  if (const CUresult error = call()) return error;
  const Process::Excess excess = process.measure_since(before, made());
  if (excess.gpu == nullptr) return CUDA_SUCCESS;
  undo();
  process.measure_all();
  return process.locked([&] { return excess.gpu->refuse(excess.bytes, purpose); });
}

inline CUcontext current_handle() {
  CUcontext handle = nullptr;
  REAL(cuCtxGetCurrent)(&handle);
  return handle;
}

inline bool is_primary_active(CUdevice device) {
  unsigned flags = 0;
  int is_active = 0;
  REAL(cuDevicePrimaryCtxGetState)(device, &flags, &is_active);
  return is_active != 0;
}

// Lets a launch go straight to the driver while the terms are those last found to need no pacing.
struct LaunchGate {
  bool is_open() const {
    return generation.load(std::memory_order_relaxed)->load(std::memory_order_relaxed) ==
           unpaced.load(std::memory_order_relaxed);
  }

  static constexpr std::atomic<std::uint32_t> kNoLedger = 0;
  std::atomic<const std::atomic<std::uint32_t>*> generation = &kNoLedger;
  std::atomic<std::uint64_t> unpaced = 0;
};

inline constinit LaunchGate launch_gate;

}  // namespace gpuslice::quota
