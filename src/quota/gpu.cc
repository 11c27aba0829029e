#include "quota/gpu.h"

#include <bit>

#include "quota/log.h"
#include "quota/mps.h"
#include "quota/real.h"

namespace gpuslice::quota {
namespace {

// Charged for a context when nobody in the job could measure one. See docs/reference/memory.md.
constexpr std::uint64_t kContextEstimate = 300 * kMiB;

// A context is mostly a stack for each thread that the GPU can run at once. The stacks alone are a
// lower bound, and the other two make one that is a little above the sizes that have been reported.
// docs/reference/memory.md states both.
constexpr std::uint64_t kStackPerThread = 1024;
constexpr std::uint64_t kContextPerThread = 2048;
constexpr std::uint64_t kContextBase = 64 * kMiB;

// The driver takes up to 13 MiB in nobody's name. A neighbour would have a context, which is more.
constexpr std::uint64_t kMostInNobodysName = 16 * kMiB;

// For how many calls in a row, and how much memory, the GPU's total may stand in for the process
// list. docs/internals/memory.md states both.
constexpr unsigned kMaxSkippedLists = 31;
constexpr std::uint64_t kMaxUnconfirmed = 128 * kMiB;

// How often to measure again when other threads' calls keep blurring the figure.
constexpr unsigned kMaxBlurredMeasurements = 8;

std::optional<std::uint64_t> reserved_by(const Reservoir& reservoir, CUdevice device) {
  if (reservoir.is_destroyed) return std::nullopt;
  const RelaxedCapture relaxed;
  std::uint64_t bytes = 0;
  const CUresult result = reservoir.pool != nullptr
                              ? REAL(cuMemPoolGetAttribute)(
                                    reservoir.pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes)
                              : REAL(cuDeviceGetGraphMemAttribute)(
                                    device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &bytes);
  return result == CUDA_SUCCESS ? std::optional(bytes) : std::nullopt;
}

bool has_neighbours(std::uint64_t remainder) { return remainder > kMostInNobodysName; }

// Drivers that give no figures give zero for everybody.
bool has_figures(const Listing& listing) {
  return std::ranges::any_of(listing.processes, [](const ListedProcess& process) {
    return process.bytes.value_or(0) != 0;
  });
}

}  // namespace

Gpu::Gpu(CUdevice device, std::size_t index, std::size_t record, std::uint64_t size,
         LiveTerms& terms, Identity& identity, bool under_mps)
    : terms_(terms),
      identity_(identity),
      account_(source.view(), record),
      device_(device),
      index_(index),
      record_index_(record),
      size_(size),
      under_mps_(under_mps) {}

std::uint64_t Gpu::room() { return minus(shown_size(), account_.job_total()); }

// The driver may have given memory back without a call that we see.
bool Gpu::reserve_after_review(std::uint64_t bytes) {
  const std::uint64_t held = account_.held();
  measure();
  return account_.held() < held && top_up(bytes);
}

// Kernels take memory as they first run, so look again each time that half of the room has gone.
// A program that stays below its earlier peak is not measured again.
void Gpu::measure_ahead_of(std::uint64_t bytes) {
  measure_if_changed();
  const std::uint64_t room = this->room();
  if (blurred_measurements_ == 0 && bytes <= room) {
    next_measurement_ = tracked_ + bytes + (room - bytes) / 2 + 1;
  }
}

Gpu::Remainder Gpu::remainder() const {
  const auto in_use = calls_ == 0 ? memory_in_use(terms().uuid.data()) : std::nullopt;
  return in_use ? Remainder(*in_use - account_.held()) : std::nullopt;
}

// A neighbour that frees what this process takes hides it from the total, but not for long.
bool Gpu::may_skip_list() { return ++skipped_lists_ <= kMaxSkippedLists; }

void Gpu::measure_if_changed() {
  refresh_reservoirs();
  next_measurement_ = tracked_ + 1;
  const bool is_unchanged =
      measured_remainder_ && unconfirmed_ == 0 && remainder() == measured_remainder_;
  if (!is_unchanged || !may_skip_list()) measure();
}

std::uint64_t Gpu::measure_since(Remainder before, Code made) {
  const Remainder after = before ? remainder() : std::nullopt;
  if (!before || !after) return measure();
  const auto measure_or_infer = [&] {
    const std::uint64_t excess = measure();
    return has_figure() ? excess : infer_code(*before, *after, made);
  };
  if (!has_figure() || !may_skip_list()) return measure_or_infer();
  // A fall is a neighbour's doing. It is not refunded, but it brings the next list nearer.
  const auto change = static_cast<std::int64_t>(*after - *before);
  const std::uint64_t rise = std::max<std::int64_t>(change, 0);
  unconfirmed_ += std::abs(change);
  if (unconfirmed_ > kMaxUnconfirmed || !is_granted(rise)) return measure_or_infer();
  overhead_ += rise;
  note_peak();
  // It has used up room, as an allocation does. A measurement that was due stays due.
  for (std::uint64_t next = next_measurement_;
       !next_measurement_.compare_exchange_weak(next, minus(next, rise));) {
  }
  return 0;
}

// Returns the cost, and charges nothing, if it does not fit.
std::uint64_t Gpu::infer_code(std::uint64_t before, std::uint64_t after, Code made) {
  const auto change = static_cast<std::int64_t>(after - before);
  if (change < 0) refund_inferred(inferred_code_.remove(made.key, -change));  // a lowered limit
  const std::uint64_t bytes =
      inferred_code_.weigh(std::max<std::int64_t>(change, 0), has_neighbours(before));
  if (bytes == 0) return 0;
  if (!is_granted(bytes) && !(trim_pools() && is_granted(bytes))) return bytes;
  overhead_ += bytes;
  inferred_code_.add(made, bytes);
  note_peak();
  return 0;
}

// A figure that has come since has replaced the inferred charges, and shows the release by itself.
void Gpu::refund_inferred(std::uint64_t bytes) {
  if (!has_figure()) set_overhead(overhead_ - std::min(bytes, minus(overhead_, context_bytes_)));
}

// Nothing if NVML does not say what this process holds. It may have been down when the context was
// made, or may never say, so it is asked less and less often.
std::optional<std::uint64_t> Gpu::read_figure() {
  if (contexts_ == 0) return std::nullopt;
  const unsigned attempt = ++blind_measurements_;
  if (!std::has_single_bit(attempt) && attempt % (kMaxSkippedLists + 1) != 0) return std::nullopt;
  const Listing listing = is_listed_as_client_ ? list(Lists::kMps) : list();
  if (!identity_.has_candidates()) identity_.learn_late(listing);
  const std::optional<std::uint64_t> figure = identity_.usage(listing);
  // The open kernel modules from 535.113 to 560 give a container zero for each of its processes.
  if (!figure || (*figure == 0 && context_bytes_ != 0)) return std::nullopt;
  blind_measurements_ = 0;
  return figure;
}

std::uint64_t Gpu::managed() const {
  std::uint64_t bytes = managed_;
  for (const Reservoir* pool = graph_memory_.next; pool != nullptr; pool = pool->next) {
    if (pool->is_managed) bytes += pool->charged;
  }
  return bytes;
}

// Nothing if the figure is too small to have all the tracked memory in it, and so is not whole.
std::optional<std::uint64_t> Gpu::overhead_in(std::uint64_t figure, std::uint64_t tracked) {
  // NVML is reported to leave managed memory out. That is assumed, unless the overhead as it was
  // is much better explained by a figure that has it in. The overhead may then change by any
  // amount, so that finding stands until there is more managed memory to test it with.
  const std::uint64_t managed = std::min(this->managed(), tracked);
  if (figure >= tracked && managed != 0) {
    const std::uint64_t rest = figure - tracked;
    if (std::max(rest, overhead_) - std::min(rest, overhead_) < managed / 2) {
      managed_in_figure_ = std::max(managed_in_figure_, managed);
    }
    if (managed <= managed_in_figure_) return rest;
  }
  managed_in_figure_ = 0;
  const std::uint64_t pinned = tracked - managed;
  return figure >= pinned ? std::optional(figure - pinned) : std::nullopt;
}

std::uint64_t Gpu::measure(std::uint64_t freed) {
  refresh_reservoirs();
  next_measurement_ = tracked_ - freed + 1;
  // Before the list, so that what is taken in between shows as a change.
  const Remainder remainder = has_figure() && identity_.pid() ? this->remainder() : std::nullopt;
  const std::uint64_t held = account_.held();
  const std::optional<std::uint64_t> figure = read_figure();
  source.view().slot().nvml_pid = identity_.pid().value_or(0);
  const std::uint64_t previous = overhead_;
  if (figure) {
    tracked_ -= freed;
    overhead_ += freed;
  } else {
    refund(freed);
  }
  // Another thread may have made a reservoir grow or shrink while NVML was asked.
  const std::uint64_t earlier = tracked_;
  refresh_reservoirs();
  const bool is_blurred = figure && (calls_ != 0 || tracked_ != earlier);

  std::uint64_t overhead = contexts_ != 0 ? previous : 0;
  if (figure) overhead = overhead_in(*figure, std::max(earlier, tracked_)).value_or(previous);
  if (figure && !identity_.pid()) {
    // The figure may be another candidate's. The least of them may also have been half way through
    // making its context when ours was charged.
    if (tracked_ == 0 && contexts_ == 1) bare_context_ = std::max(bare_context_, *figure);
    overhead = std::max({overhead, context_bytes_, bare_context_, measured_context().value_or(0)});
  }
  if (is_blurred) {
    overhead = std::max(overhead, overhead_);  // Tracked memory that does not exist hides as much.
    blurred_measurements_ = (blurred_measurements_ + 1) % kMaxBlurredMeasurements;
    if (blurred_measurements_ != 0) expect_overhead();
  } else {
    blurred_measurements_ = 0;
  }
  const std::uint64_t growth = minus(overhead, overhead_);
  const bool fits = set_overhead(overhead);
  measured_remainder_ = remainder && figure && !is_blurred
                            ? Remainder(*remainder + held - account_.held())
                            : std::nullopt;
  unconfirmed_ = 0;
  skipped_lists_ = 0;
  return fits || make_room() ? 0 : growth;
}

// Returns whether it fitted.
bool Gpu::charge_regardless(std::uint64_t bytes) {
  if (bytes == 0) return true;
  if (!is_granted(bytes)) {
    account_.force(bytes);
    return false;
  }
  account_.note_peak();
  return true;
}

bool Gpu::set_overhead(std::uint64_t bytes) {
  const std::uint64_t before = std::exchange(overhead_, bytes);
  account_.refund(minus(before, bytes));
  return charge_regardless(minus(bytes, before));
}

// By any process of the job.
std::optional<std::uint64_t> Gpu::measured_context() const {
  const std::uint64_t stored = record().context_size;
  return stored != 0 && stored <= size_ ? std::optional(stored - 1) : std::nullopt;
}

std::uint64_t Gpu::estimate_context() {
  if (const std::optional<std::uint64_t> measured = measured_context()) return *measured;
  return std::min(kContextEstimate, room() / 2 / kBlock * kBlock);
}

std::uint64_t Gpu::attribute(CUdevice_attribute name) const {
  int value = 0;
  REAL(cuDeviceGetAttribute)(&value, name, device_);
  return value;
}

std::uint64_t Gpu::smallest_context() const {
  return attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *
         attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) * kStackPerThread;
}

std::uint64_t Gpu::largest_context() const {
  const std::uint64_t sms = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  const std::uint64_t threads = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  // MPS may show only some of the SMs, none of which has more than 128 cores.
  const std::uint64_t all_sms =
      std::max<std::uint64_t>(sms, count_cores(terms().uuid.data()).value_or(0) / 128);
  return round_up(kContextBase + all_sms * threads * kContextPerThread, kBlock);
}

// With no figure for the process, a context costs what the GPU's total rose by as it was made. That
// includes what the neighbours took or freed meanwhile, so it is believed only within the sizes
// that a context can have.
std::uint64_t Gpu::infer_context(std::uint64_t before, std::uint64_t after) {
  const std::uint64_t rise = after - before;
  if (rise > size_ || (rise < smallest_context() && has_neighbours(before))) {
    return estimate_context();
  }
  const std::uint64_t largest = largest_context();
  const std::uint64_t bytes = std::min(rise, measured_context().value_or(largest));
  if (bytes < largest) record().context_size = bytes + 1;
  return bytes;
}

void Gpu::begin_context() {
  source.view().slot().expected_mib[record_index_] = std::min(estimate_context(), room()) / kMiB;
  before_context_ = remainder();
}

void Gpu::end_context() {
  source.view().slot().expected_mib[record_index_] = 0;
  before_context_.reset();
}

Gpu::ContextCharge Gpu::add_context(const Listing& before, const Listing& after, bool is_new) {
  const bool is_first = contexts_ == 0;
  const std::uint64_t held = account_.held();
  if (is_first) identity_.learn(before, after, held, under_mps_);
  const std::optional<std::uint64_t> used = identity_.usage(after);
  const std::optional<std::uint32_t> pid = identity_.pid();
  const ListedProcess* listed = pid ? after.find(*pid) : nullptr;
  is_listed_as_client_ = listed != nullptr && listed->is_mps_client;

  // Among several candidates, the least is right only while each has nothing but a context.
  bool is_measured = used.value_or(0) != 0 && (pid || is_first);
  ContextCharge charge{};
  if (is_measured) {
    // What was there already is not this context's. Our own count of that is safe from other
    // threads, but knows nothing of a program replaced by exec, and differs on managed memory.
    const ListedProcess* earlier =
        pid && ((is_first && held == 0) || managed() != 0) ? before.find(*pid) : nullptr;
    const std::uint64_t rest =
        earlier != nullptr && earlier->bytes <= used ? earlier->bytes.value_or(0) : held;
    charge.bytes = minus(used.value_or(0), rest);
    if (pid && is_first && rest == 0 && is_new) record().context_size = charge.bytes + 1;
  } else if (const Remainder now = is_new ? remainder() : std::nullopt; now && before_context_) {
    // A neighbour's exit can leave the total as it was, so that alone does not bear out a zero.
    if (used == 0 && now == before_context_ && has_figures(after)) record().context_size = 1;
    charge.bytes = infer_context(*before_context_, *now);
    is_measured = used == 0 && measured_context() == 0;
  } else {
    charge.bytes = estimate_context();
  }

  ++contexts_;
  context_bytes_ += charge.bytes;
  blind_measurements_ = is_measured ? 0 : 1;
  measured_remainder_.reset();
  end_context();
  charge.fits = set_overhead(overhead_ + charge.bytes) || !is_measured || make_room();
  expect_overhead();
  ledger::Slot& slot = source.view().slot();
  slot.nvml_pid = pid.value_or(0);
  slot.context_mask |= 1U << record_index_;
  if (is_first) warn_of_extra_process(terms_.get(), terms().compute, record_index_);
  report_context(charge.bytes, is_measured ? pid : std::nullopt);
  return charge;
}

void Gpu::report_context(std::uint64_t bytes, std::optional<std::uint32_t> pid) const {
  static constinit bool has_warned = false;
  if (pid) {
    log(Level::kInfo, "NVML lists this process as %u; its context on %s takes %s", *pid,
        terms().uuid.data(), size_text(bytes).data());
  } else if (!std::exchange(has_warned, true)) {
    log(Level::kWarning,
        "cannot tell from NVML how much of %s is this process's; charging an estimate of %s for "
        "its context. The cap holds, but loaded code may go uncounted",
        terms().uuid.data(), size_text(bytes).data());
  }
}

void Gpu::remove_context(CUcontext handle, std::uint64_t bytes) {
  refund_inferred(inferred_code_.remove_all_of(handle));
  context_bytes_ -= bytes;
  bare_context_ = 0;
  set_overhead(minus(overhead_, bytes));
  if (--contexts_ == 0) {
    inferred_code_ = {};
    source.view().slot().context_mask &= ~(1U << record_index_);
  }
  measure();
}

void Gpu::add_reservoir(Reservoir& reservoir) {
  reservoir.next = std::exchange(graph_memory_.next, &reservoir);
}

void Gpu::remove_reservoir(Reservoir& reservoir) {
  refund(std::exchange(reservoir.charged, 0));
  Reservoir* previous = &graph_memory_;
  while (previous->next != &reservoir) previous = previous->next;
  previous->next = reservoir.next;
}

void Gpu::refresh(Reservoir& reservoir, std::uint64_t presumed) {
  const std::uint64_t paid = reservoir.charged + reservoir.credit;
  reservoir.charged = reserved_by(reservoir, device_).value_or(reservoir.charged + presumed);
  reservoir.credit =
      std::min({reservoir.credit, reservoir.promised, minus(paid, reservoir.charged)});
  const std::uint64_t due = reservoir.charged + reservoir.credit;
  refund(minus(paid, due));
  tracked_ += minus(due, paid);
  charge_regardless(minus(due, paid));
}

bool Gpu::settle(Reservoir& reservoir, Reservoir::Growth growth, CUresult result) {
  reservoir.promised -= growth.reserved;
  refresh(reservoir, result == CUDA_SUCCESS ? std::min(growth.reserved, reservoir.credit) : 0);
  if (reservoir.charged > growth.foreseen && !is_granted(0) && !make_room()) return false;
  note_peak();
  return true;
}

void Gpu::refresh_reservoirs() {
  for (Reservoir* reservoir = &graph_memory_; reservoir != nullptr; reservoir = reservoir->next) {
    if (reservoir->charged != 0) refresh(*reservoir);
  }
}

// Under the job's lock, which keeps the pools from being destroyed. A trim waits for no stream.
bool Gpu::trim_pools(const Reservoir* spared) {
  const std::uint64_t before = tracked_;
  for (Reservoir* reservoir = graph_memory_.next; reservoir != nullptr;
       reservoir = reservoir->next) {
    if (reservoir == spared || reservoir->charged == 0 || reservoir->is_destroyed) continue;
    const RelaxedCapture relaxed;
    REAL(cuMemPoolTrimTo)(reservoir->pool, 0);
    refresh(*reservoir);
  }
  return tracked_ < before;
}

CUresult Gpu::refuse(std::uint64_t bytes, const char* purpose) {
  ++record().refusals;
  const std::uint64_t asked = std::min(bytes, ledger::kMaxBytes);
  record().refused_memory = asked;
  record().needed_memory = account_.job_total() + round_up(asked, kBlock);
  // Frameworks try, free and try again, so one line a second is enough.
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const std::int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  if (now_ms < quiet_until_ms_) return CUDA_ERROR_OUT_OF_MEMORY;
  quiet_until_ms_ = now_ms + 1000;

  if (verdict_ == ledger::Verdict::kDamaged) {
    source.explain(ledger::Status::kDamaged);
  } else {
    const bool in_slice = source.origin() == Origin::kSlice;
    log(Level::kWarning,
        "out of memory: refused %s%s on %s, where the job holds %s of its cap of %s (%s%s)",
        size_text(bytes).data(), purpose, terms().uuid.data(),
        size_text(account_.job_total()).data(), size_text(shown_size()).data(),
        in_slice ? "slice " : "CUDA_DEVICE_MEMORY_LIMIT", terms_.get().name.data());
  }
  return CUDA_ERROR_OUT_OF_MEMORY;
}

}  // namespace gpuslice::quota
