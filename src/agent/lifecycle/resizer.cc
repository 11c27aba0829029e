#include "agent/lifecycle/resizer.h"

#include "base/text.h"
#include "policy/residue.h"

namespace gpuslice {
namespace {

// What its user would hold, of each thing that the change adds to.
Holdings grown_holdings(const RunningSlice& running, const Change& change, Holdings held) {
  const bool burst = running.slice().burst;
  Holdings growth;
  for (std::size_t i = 0; i < running.occupancy.size(); ++i) {
    growth.memory += std::max<Bytes>(0, change.memory.value_or(0) - running.memory_held(i));
    if (!change.compute) continue;
    growth.compute += std::max(0, counted_compute(*change.compute, burst) -
                                      counted_compute(running.compute_held(), burst));
  }
  return {.memory = growth.memory > 0 ? held.memory + growth.memory : 0,
          .compute = growth.compute > 0 ? held.compute + growth.compute : 0};
}

void check_job(const RunningSlice& running, const Change& change) {
  const Slice& slice = running.slice();
  if (running.suspension()) {
    throw Error(Code::kInvalid,
                fmt::format("{} is {}", slice.name, name_of(running.suspension()->state)),
                "change it when it runs again");
  }
  if (!running.usage().intact) {
    throw Error(Code::kInvalid, fmt::format("the ledger of {} is damaged", slice.name),
                "restart the job");
  }
  if (change.compute.value_or(kWholeGpu) < kWholeGpu && !running.own_mps_servers.empty()) {
    throw Error(
        Code::kInvalid,
        fmt::format("{} runs its own MPS, under which no compute limit could be kept", slice.name),
        "restart the job with --compute");
  }
}

std::string describe_memory(const RunningSlice& running, Bytes limit) {
  Bytes used = 0;
  for (const SliceOccupancy& occupancy : running.occupancy) used = std::max(used, occupancy.used);
  std::string note = fmt::format("memory: {}, in force now", format_size(limit));
  if (used > limit) {
    note += fmt::format(
        "; the job keeps the {} that it holds, and can allocate nothing until it is under the "
        "limit",
        format_size(used));
  }
  return note;
}

std::string describe_compute(const Slice& slice, Compute compute) {
  if (slice.mode == Mode::kIsolated) {
    return fmt::format("compute: {}, in force now", format_compute(compute));
  }
  return fmt::format(
      "compute: {}, for new processes only; MPS fixes a process's SMs when it starts CUDA",
      format_compute(compute));
}

std::vector<std::string> resize(RunningSlice& running, const Change& change) {
  const Slice& slice = running.slice();
  running.amend([&](Slice& changed) {
    if (slice.mode == Mode::kOverlap && change.compute) {
      changed.earlier_compute = running.compute_held();
      changed.earlier_processes.clear();
      for (const auto& process : running.attached())
        changed.earlier_processes.push_back(process.pid);
    }
    for (Grant& grant : changed.grants) {
      changed.whole = changed.whole && change.memory.value_or(grant.memory) >= grant.memory;
      grant.memory = change.memory.value_or(grant.memory);
      grant.compute = change.compute.value_or(grant.compute);
    }
  });
  std::vector<std::string> notes;
  if (change.memory) notes.push_back(describe_memory(running, *change.memory));
  if (change.compute) notes.push_back(describe_compute(slice, *change.compute));
  return notes;
}

}  // namespace

Resizer::Resizer(Loop& loop, RunningSlices& slices, const Limits& limits, Callback wake)
    : loop_(loop), slices_(slices), limits_(limits), wake_(std::move(wake)) {}

void Resizer::submit(Order order) {
  arrivals_.push_back({std::move(order), loop_.in(Residue::kLongestDrain + 1s)});
  wake_();
}

// A change outdates the GPUs' states, so a pass makes at most one.
void Resizer::pass(std::span<const GpuState> gpu_states) {
  std::optional<std::vector<std::string>> notes;
  due_.remove_if([&](const Pending& pending) {
    if (!pending.order.is_wanted()) return true;
    if (notes) return false;
    const Failure failure = failure_of([&] { notes = try_one(pending, gpu_states); });
    if (!failure && !notes) return false;
    pending.order.done(failure, notes.value_or(std::vector<std::string>()));
    return true;
  });
  if (notes) return wake_();
  if (!due_.empty()) retry_ = loop_.after(10ms, wake_);  // The driver gives no event.
}

void Resizer::refuse_all(const Error& error) {
  for (const Pending& pending : std::exchange(due_, {})) pending.order.done(error, {});
}

// Nothing while the memory that it needs is still draining.
std::optional<std::vector<std::string>> Resizer::try_one(const Pending& pending,
                                                         std::span<const GpuState> gpu_states) {
  RunningSlice* running = slices_.find(pending.order.slice);
  if (running == nullptr) throw Error(Code::kNotFound, "the slice has ended", "see 'gpuslice ls'");
  const Slice& slice = running->slice();
  const Change& change = pending.order.change;
  check_job(*running, change);
  const Growth outlook = grow(slice, change, gpu_states);
  if (const Holdings wanted = grown_holdings(*running, change, slices_.holdings_of(slice.uid));
      (wanted.memory > 0 || wanted.compute > 0) && !slice.is_a_schedulers()) {
    if (const auto error = limits_.check(slice.uid, wanted)) throw Error(*error);
  }
  if (outlook == Growth::kReady) {
    std::vector<std::string> notes = resize(*running, change);
    log("{}: {}", slice.name, join(notes, "; "));
    return notes;
  }
  if (!loop_.has_reached(pending.give_up_at)) return std::nullopt;
  throw Error(Code::kNoCapacity,
              "the driver has yet to free the memory of a process that has ended", "try again");
}

}  // namespace gpuslice
