// What this process is charged on one GPU.
//
// The charge has two parts. *Tracked* memory is what the program asked for: it is reserved before
// the driver is called. *Overhead* is whatever else the driver holds for the process, such as
// contexts, code and padding: it is the rest of NVML's figure, and is known only afterwards.
//
// That figure is in NVML's process list, which is slow. The GPU's total in use is quick to read,
// but has the neighbours in it. So the total says when the list is worth reading, and stands in for
// it for a while; only the list can have a call refused. Where the list has no figure for the
// process, the total is all there is.
#pragma once

#include "abi/cuda.h"
#include "ledger/account.h"
#include "quota/identity.h"
#include "quota/inferred_code.h"
#include "quota/source.h"

namespace gpuslice::quota {

// The driver takes memory from the GPU in these, and packs smaller allocations into them.
inline constexpr std::uint64_t kBlock = 2 * kMiB;

// What a reservoir usually grows by. This is not documented, so nothing is refused because of it.
inline constexpr std::uint64_t kReservoirStep = 32 * kMiB;

// Memory that the driver keeps for reuse: a pool, or what backs graphs. It is charged by what the
// driver says it holds.
struct Reservoir {
  CUmemoryPool pool;  // null for graph memory
  std::uint64_t charged;
  bool is_destroyed;  // so it cannot be asked
  bool is_managed;
  Reservoir* next;
  // Any thread may be the first to see growth, so what is reserved for it is kept here.
  std::uint64_t promised;  // by the calls under way
  std::uint64_t credit;    // the part of that which growth has not used yet

  // A call that is about to make it grow.
  struct Growth {
    std::uint64_t reserved;
    std::uint64_t foreseen;  // the size up to which that pays
  };

  Growth expect(std::uint64_t reserved) {
    promised += reserved;
    credit += reserved;
    return {reserved, charged + reserved};
  }
};

// Unless it says otherwise, a function needs the job's lock.
class Gpu {
 public:
  Gpu(CUdevice device, std::size_t index, std::size_t record, std::uint64_t size, LiveTerms& terms,
      Identity& identity, bool under_mps);

  // These need no lock.
  CUdevice device() const { return device_; }
  const ledger::GpuTerms& terms() const { return terms_.get().gpus[index_]; }
  ledger::GpuRecord& record() const { return account_.record(); }
  bool is_capped() const { return cap() != ledger::kUncapped; }
  std::uint64_t shown_size() const { return std::min(cap(), size_); }
  // Where Linux manages the memory, the driver's free figure leaves out the page cache and pages
  // that have been freed, though both can be had. On GB10 it can be a twentieth of the truth.
  bool understates_free_memory() const {
    return attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0 ||
           attribute(CU_DEVICE_ATTRIBUTE_NUMA_CONFIG) != 0;
  }
  Listing list() const { return list(under_mps_ ? Lists::kBoth : Lists::kCompute); }

  // Adds to the tracked memory if it fits. Zero bytes fit while the job is within its cap.
  [[nodiscard]] bool reserve(std::uint64_t bytes) {
    return reserve_beside_pools(bytes) || (trim_pools() && top_up(bytes));
  }

  // The same, but it leaves the pools their idle memory.
  [[nodiscard]] bool reserve_beside_pools(std::uint64_t bytes) {
    if (plus(tracked_, bytes) >= next_measurement_.load(std::memory_order_relaxed)) [[unlikely]] {
      measure_ahead_of(bytes);
    }
    return top_up(bytes) || reserve_after_review(bytes);
  }

  // The same for memory that may exist already, which a measurement would take for overhead.
  [[nodiscard]] bool top_up(std::uint64_t bytes) {
    if (!is_granted(bytes)) return false;
    tracked_ += bytes;
    return true;
  }

  void refund(std::uint64_t bytes) {
    tracked_ -= bytes;
    account_.refund(bytes);
  }

  // Bracket a driver call, made without the lock, for which memory is charged but may not exist.
  void begin_call() { ++calls_; }
  void end_call() { --calls_; }

  // Call when a reservation has become real memory.
  void note_peak() { account_.note_peak(); }

  // Counts and explains a request that did not fit. Returns CUDA_ERROR_OUT_OF_MEMORY.
  [[gnu::cold]] CUresult refuse(std::uint64_t bytes, const char* purpose = "");

  // What the whole job holds.
  std::uint64_t job_total() {
    if (next_measurement_.load(std::memory_order_relaxed) == 0 || unconfirmed_ != 0) [[unlikely]] {
      measure_if_changed();
    }
    return account_.job_total();
  }

  // Brings the overhead up to date. Returns by how much it has grown, if that broke the cap.
  // `freed` is tracked memory to refund, but for what NVML still shows, which becomes overhead.
  std::uint64_t measure(std::uint64_t freed = 0);

  // What is in use on the GPU beyond this process's charge, modulo 2^64. Nothing if NVML does not
  // say, or if another thread's call may have memory charged that does not exist.
  using Remainder = std::optional<std::uint64_t>;
  Remainder remainder() const;

  // The same as measure(), but usually quicker, after a call that has made the driver take memory.
  // `before` is from begin_overhead(), just before that call, and `made` is what it made.
  Remainder begin_overhead() const { return contexts_ != 0 ? remainder() : std::nullopt; }
  std::uint64_t measure_since(Remainder before, Code made);

  // Call before the driver gives overhead back: once it has, the figure would no longer show
  // whether new managed memory is in it.
  void begin_release() {
    if (managed() > managed_in_figure_) measure();
  }

  // Refunds what the code with this handle was charged with no figure, if anything.
  void forget_code(std::uint64_t key) { refund_inferred(inferred_code_.remove(key)); }

  // The driver may take memory soon: measure at the next allocation or query. Needs no lock.
  void expect_overhead() { next_measurement_.store(0, std::memory_order_relaxed); }

  // For the part of the tracked memory that is managed and in no pool.
  void add_managed(std::uint64_t bytes) { managed_ += bytes; }
  void remove_managed(std::uint64_t bytes) { managed_ = minus(managed_, bytes); }

  // Bracket the creation of a context. Meanwhile the agent is shown an estimate for it.
  void begin_context();
  void end_context();

  struct ContextCharge {
    std::uint64_t bytes;
    bool fits;  // an estimate always does
  };

  // Charges a context that has just been created, given the listings from around its creation.
  // One that is not new may hold allocations already, and so tells nothing of a context's size.
  ContextCharge add_context(const Listing& before, const Listing& after, bool is_new);
  void remove_context(CUcontext handle, std::uint64_t bytes);

  Reservoir& graph_memory() { return graph_memory_; }
  void add_reservoir(Reservoir& reservoir);
  void remove_reservoir(Reservoir& reservoir);

  // Charges what the driver says the reservoir holds now. If it will not say, the reservoir is
  // taken to have grown by `presumed`.
  void refresh(Reservoir& reservoir, std::uint64_t presumed = 0);

  // After the call: refunds what it did not use. Returns false if it grew by more and broke the
  // cap.
  bool settle(Reservoir& reservoir, Reservoir::Growth growth, CUresult result);

  void refresh_reservoirs();

  // Takes back the pools' idle memory, as the driver does before it refuses anything on a full GPU.
  // Returns whether there was any.
  [[gnu::cold]] bool trim_pools(const Reservoir* spared = nullptr);

 private:
  std::uint64_t cap() const { return cap_on(terms_.get(), index_); }
  Listing list(Lists lists) const { return list_processes(terms().uuid.data(), lists); }
  bool has_figure() const { return contexts_ != 0 && blind_measurements_ == 0; }

  bool is_granted(std::uint64_t bytes) {
    const std::uint64_t limit = cap();
    verdict_ = terms_.is_damaged() ? ledger::Verdict::kDamaged : account_.reserve(bytes, limit);
    return verdict_ == ledger::Verdict::kGranted;
  }

  // For growth that has broken the cap. Returns whether trimming the pools has mended it.
  bool make_room() { return trim_pools() && is_granted(0); }

  [[gnu::cold]] bool reserve_after_review(std::uint64_t bytes);
  [[gnu::cold]] void measure_ahead_of(std::uint64_t bytes);
  [[gnu::cold]] void measure_if_changed();
  bool may_skip_list();
  std::optional<std::uint64_t> read_figure();
  std::optional<std::uint64_t> overhead_in(std::uint64_t figure, std::uint64_t tracked);
  std::uint64_t managed() const;
  bool charge_regardless(std::uint64_t bytes);
  bool set_overhead(std::uint64_t bytes);
  std::uint64_t room();
  std::optional<std::uint64_t> measured_context() const;
  std::uint64_t estimate_context();
  std::uint64_t attribute(CUdevice_attribute name) const;
  std::uint64_t smallest_context() const;
  std::uint64_t largest_context() const;
  std::uint64_t infer_context(std::uint64_t before, std::uint64_t after);
  std::uint64_t infer_code(std::uint64_t before, std::uint64_t after, Code made);
  void refund_inferred(std::uint64_t bytes);
  void report_context(std::uint64_t bytes, std::optional<std::uint32_t> pid) const;

  LiveTerms& terms_;
  Identity& identity_;
  ledger::Account account_;
  const CUdevice device_;
  const std::size_t index_;         // in the terms
  const std::size_t record_index_;  // in the ledger
  const std::uint64_t size_;        // of the whole GPU
  const bool under_mps_;

  std::uint64_t tracked_ = 0;
  std::uint64_t overhead_ = 0;
  std::uint64_t context_bytes_ = 0;  // the part of the overhead that is known to be contexts
  std::uint64_t bare_context_ = 0;   // with several candidates: the best lower bound on one's size
  unsigned contexts_ = 0;
  std::uint64_t managed_ = 0;
  std::uint64_t managed_in_figure_ = 0;  // how much there was when a figure last proved to have it
  InferredCode inferred_code_;
  bool is_listed_as_client_ = false;
  Remainder before_context_;
  Remainder measured_remainder_;   // at the last measurement, if that was sharp
  std::uint64_t unconfirmed_ = 0;  // how far the total has moved in the calls that it stood in for
  unsigned skipped_lists_ = 0;
  unsigned calls_ = 0;
  unsigned blurred_measurements_ = 0;
  unsigned blind_measurements_ = 0;                  // in a row that had no figure
  std::atomic<std::uint64_t> next_measurement_ = 0;  // due when the tracked memory reaches this
  ledger::Verdict verdict_ = ledger::Verdict::kGranted;
  std::int64_t quiet_until_ms_ = 0;
  Reservoir graph_memory_{};  // and the head of the list of reservoirs
};

}  // namespace gpuslice::quota
