#include "policy/growth.h"

#include "policy/offer.h"
#include "policy/time_shares.h"

namespace gpuslice {
namespace {

void check_change(const Slice& slice, const Change& change) {
  if (!change.memory && !change.compute) {
    throw Error(Code::kInvalid, "there is nothing to change", "give --memory, --compute or both");
  }
  validate(Demand{.memory = change.memory.value_or(1), .compute = change.compute});
  if (!slice.enforced()) {
    throw Error(Code::kInvalid,
                fmt::format("{} has no limits to change: its scheduler gave it none", slice.name),
                "ask the scheduler for a fraction of a GPU");
  }
  if (slice.mode == Mode::kOverlap && change.compute &&
      *change.compute < slice.processes * kLeastMpsCompute) {
    throw Error(Code::kInvalid,
                fmt::format("MPS cannot give each of {} processes under 1%", slice.processes),
                "ask for more");
  }
}

Growth grow_on(const Slice& slice, const Change& change, const GpuState& gpu_state) {
  const Tenant& own = *std::ranges::find(gpu_state.tenants, slice.id, &Tenant::id);
  const auto require = [&](Bytes spare_memory, Compute spare_compute, const std::string& why) {
    const Bytes memory = own.memory + std::max<Bytes>(0, spare_memory);
    const Compute compute = own.compute + std::max(0, spare_compute);
    if (change.memory <= memory && change.compute <= compute) return;
    const std::string most =
        change.memory > memory ? format_size(memory) : format_compute(compute) + " of compute";
    throw Error(
        Code::kNoCapacity,
        fmt::format("{} can have at most {} on GPU {}{}", slice.name, most, gpu_state.index, why),
        "ask for less, or wait for another job to end");
  };
  const Bytes free = usable_memory(gpu_state) - gpu_state.sum(&Tenant::memory);
  const Compute free_compute = kWholeGpu - gpu_state.sum(&Tenant::compute);
  // Room is being kept here for a queued request. This job was admitted only because it fits beside
  // that request, so it may not grow into the kept room.
  if (const auto& kept = gpu_state.reservation; kept && own.arrival() > kept->since) {
    require(std::min(free, kept->spare_memory), std::min(free_compute, kept->spare_compute),
            fmt::format(", where room is kept for '{}' in the queue", kept->name));
  }
  require(free, free_compute, "");
  if (slice.mode == Mode::kIsolated && gpu_state.has(Mode::kOverlap)) {
    require(free, kTimeBesideMps - time_guaranteed(gpu_state), ", beside its MPS server");
  }
  // The figures of a GPU that does not answer are old ones.
  if (!gpu_state.fault.empty() && change.memory > own.memory) {
    throw Error(Code::kGpuFault,
                fmt::format("GPU {} is unhealthy: {}", gpu_state.index, gpu_state.fault),
                "see 'gpuslice ls'");
  }
  const Bytes ready = own.memory + std::max<Bytes>(0, free - gpu_state.draining);
  return change.memory <= ready ? Growth::kReady : Growth::kDraining;
}

}  // namespace

Growth grow(const Slice& slice, const Change& change, std::span<const GpuState> gpu_states) {
  check_change(slice, change);
  Growth growth = Growth::kReady;
  for (const Grant& grant : slice.grants) {
    const auto gpu_state = std::ranges::find(gpu_states, grant.gpu, &GpuState::gpu);
    if (gpu_state == gpu_states.end()) {
      throw Error(Code::kGpuFault, fmt::format("{} is no longer there", grant.gpu.text));
    }
    growth = std::max(growth, grow_on(slice, change, *gpu_state));
  }
  return growth;
}

}  // namespace gpuslice
