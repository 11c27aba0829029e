#include "quota/gpu.h"

#include <bit>

#include "quota/log.h"
#include "quota/mps.h"
#include "quota/real.h"

namespace gpuslice::quota {
namespace {

// Charged for a context when nobody in the job could measure one. docs/memory.md states it.
constexpr std::uint64_t kContextEstimate = 300 * kMiB;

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
  measure();
  const std::uint64_t room = this->room();
  if (blurred_measurements_ == 0 && bytes <= room) {
    next_measurement_ = tracked_ + bytes + (room - bytes) / 2 + 1;
  }
}

std::uint64_t Gpu::measure(std::uint64_t freed) {
  refresh_reservoirs();
  next_measurement_ = tracked_ - freed + 1;
  // NVML may have been down when the context was made, or may be missing for good.
  if (contexts_ != 0 && !identity_.has_candidates() && std::has_single_bit(++blind_measurements_)) {
    identity_.learn_late(list());
  }
  const std::optional<std::uint64_t> figure =
      contexts_ != 0 && identity_.has_candidates() ? identity_.usage(list()) : std::nullopt;
  const std::uint64_t used = figure.value_or(0);
  source.view().slot().nvml_pid = identity_.pid().value_or(0);
  if (figure) {
    tracked_ -= freed;
    overhead_ += freed;
  } else {
    refund(freed);
  }
  // Another thread may have made a reservoir grow or shrink while NVML was asked.
  const std::uint64_t earlier = tracked_;
  refresh_reservoirs();
  const bool is_blurred = calls_ != 0 || tracked_ != earlier;

  // NVML's figure may be too low: it may leave out managed memory, or be another candidate's.
  std::uint64_t floor = has_managed_ || !identity_.pid() ? context_bytes_ : 0;
  if (figure && !identity_.pid()) {
    // The least candidate may have been half way through making its context when ours was charged.
    if (tracked_ == 0 && contexts_ == 1) bare_context_ = std::max(bare_context_, used);
    floor = std::max({floor, bare_context_, measured_context().value_or(0)});
  }
  std::uint64_t overhead = overhead_;
  if (figure || contexts_ == 0) {
    overhead = std::max(floor, minus(used, std::max(earlier, tracked_)));
  }
  if (is_blurred && figure) {
    overhead = std::max(overhead, overhead_);  // Tracked memory that does not exist hides as much.
    blurred_measurements_ = (blurred_measurements_ + 1) % kMaxBlurredMeasurements;
    if (blurred_measurements_ != 0) expect_overhead();
  } else {
    blurred_measurements_ = 0;
  }
  const std::uint64_t growth = minus(overhead, overhead_);
  return set_overhead(overhead) || make_room() ? 0 : growth;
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

// By a process of the job that knew its PID.
std::optional<std::uint64_t> Gpu::measured_context() const {
  const std::uint64_t stored = record().context_size;
  return stored != 0 && stored <= size_ ? std::optional(stored - 1) : std::nullopt;
}

std::uint64_t Gpu::estimate_context() {
  if (const std::optional<std::uint64_t> measured = measured_context()) return *measured;
  return std::min(kContextEstimate, room() / 2 / kBlock * kBlock);
}

void Gpu::expect_context(bool expected) {
  source.view().slot().expected_mib[record_index_] =
      expected ? std::min(estimate_context(), room()) / kMiB : 0;
}

Gpu::ContextCharge Gpu::add_context(const Listing& before, const Listing& after, bool is_new) {
  const bool is_first = contexts_ == 0;
  const std::uint64_t held = account_.held();
  if (is_first) identity_.learn(before, after, held, under_mps_);
  const std::optional<std::uint64_t> used = identity_.usage(after);
  const std::optional<std::uint32_t> pid = identity_.pid();

  // Among several candidates, the least is right only while each has nothing but a context.
  const bool is_measured = used && (pid || is_first);
  // What was there already is not this context's. Our own count of that is safe from other threads,
  // but knows nothing of a program replaced by exec, and may differ from NVML's on managed memory.
  const ListedProcess* earlier =
      pid && ((is_first && held == 0) || has_managed_) ? before.find(*pid) : nullptr;
  const std::uint64_t rest =
      earlier != nullptr && earlier->bytes <= used ? earlier->bytes.value_or(0) : held;
  ContextCharge charge{is_measured ? minus(*used, rest) : estimate_context(), true};
  if (used && pid && is_first && held == 0 && is_new) record().context_size = charge.bytes + 1;

  ++contexts_;
  context_bytes_ += charge.bytes;
  expect_context(false);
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

void Gpu::remove_context(std::uint64_t bytes) {
  context_bytes_ -= bytes;
  bare_context_ = 0;
  set_overhead(minus(overhead_, bytes));
  if (--contexts_ == 0) source.view().slot().context_mask &= ~(1U << record_index_);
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
