#include "agent/lifecycle/resize.h"

#include "policy/offer.h"
#include "policy/time_shares.h"

namespace gpuslice {
namespace {

// False while the room is there but is still draining.
bool check_room(const RunningSlice& job, std::size_t position, const protocol::Resize& change,
                std::span<const GpuState> gpu_states) {
  const Slice& slice = job.slice();
  const GpuUuid& gpu = slice.grants[position].gpu;
  const auto gpu_state = std::find_if(gpu_states.begin(), gpu_states.end(),
                                      [&](const GpuState& one) { return one.gpu == gpu; });
  if (gpu_state == gpu_states.end()) {
    throw Error(Code::kGpuFault, fmt::format("{} is no longer there", gpu.text));
  }
  const Bytes own_memory = job.memory_held(position);
  const Compute own_compute = job.compute_held();
  const auto require = [&](Bytes spare_memory, Compute spare_compute, const std::string& why) {
    const Bytes memory = own_memory + std::max<Bytes>(0, spare_memory);
    const Compute compute = own_compute + std::max(0, spare_compute);
    if (change.memory <= memory && change.compute <= compute) return;
    const std::string most =
        change.memory > memory ? format_size(memory) : format_compute(compute) + " of compute";
    throw Error(
        Code::kNoCapacity,
        fmt::format("{} can have at most {} on GPU {}{}", slice.name, most, gpu_state->index, why),
        "ask for less, or wait for another job to end");
  };
  const Bytes free = usable_memory(*gpu_state) - gpu_state->sum(&Tenant::memory);
  const Compute free_compute = kWholeGpu - gpu_state->sum(&Tenant::compute);
  // Or a job could start small beside a queued one, and then take its room.
  if (const auto& kept = gpu_state->reservation; kept && slice.id > kept->since) {
    require(std::min(free, kept->spare_memory), std::min(free_compute, kept->spare_compute),
            fmt::format(", where room is kept for '{}' in the queue", kept->name));
  }
  require(free, free_compute, "");
  if (slice.mode == Mode::kIsolated && gpu_state->has(Mode::kOverlap)) {
    require(free, kTimeBesideMps - time_guaranteed(*gpu_state), ", beside its MPS server");
  }
  return change.memory <= own_memory + std::max<Bytes>(0, free - gpu_state->draining);
}

void check_user_limit(const RunningSlice& job, Bytes memory, const Config& config,
                      const RunningSlices& jobs) {
  const Slice& slice = job.slice();
  Bytes growth = 0;
  for (std::size_t i = 0; i < slice.grants.size(); ++i) {
    growth += std::max<Bytes>(0, memory - job.memory_held(i));
  }
  if (growth <= 0) return;
  const Holdings wanted{jobs.holdings_of(slice.uid).memory + growth};
  if (const auto error = over_user_limit(config, slice.uid, wanted)) throw Error(*error);
}

std::string describe_memory(const RunningSlice& job, Bytes limit) {
  Bytes used = 0;
  for (const Occupancy& occupancy : job.occupancy) used = std::max(used, occupancy.used);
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

}  // namespace

std::optional<std::vector<std::string>> resize(RunningSlice& job, const protocol::Resize& change,
                                               std::span<const GpuState> gpu_states,
                                               const Config& config, const RunningSlices& jobs) {
  const Slice& slice = job.slice();
  if (!change.memory && !change.compute) {
    throw Error(Code::kInvalid, "there is nothing to change", "give --memory, --compute or both");
  }
  validate(Demand{.memory = change.memory.value_or(1), .compute = change.compute});
  if (!job.usage().intact) {
    throw Error(Code::kInvalid, fmt::format("the ledger of {} is damaged", slice.name),
                "restart the job");
  }
  const bool under_mps = slice.mode == Mode::kOverlap;
  if (under_mps && change.compute && *change.compute < slice.processes * kLeastMpsCompute) {
    throw Error(Code::kInvalid,
                fmt::format("MPS cannot give each of {} processes under 1%", slice.processes),
                "ask for more");
  }
  if (change.compute.value_or(kWholeGpu) < kWholeGpu && !job.own_mps_servers.empty()) {
    throw Error(
        Code::kInvalid,
        fmt::format("{} runs its own MPS, under which no compute limit could be kept", slice.name),
        "restart the job with --compute");
  }
  bool available_now = true;
  for (std::size_t i = 0; i < slice.grants.size(); ++i) {
    available_now &= check_room(job, i, change, gpu_states);
  }
  if (change.memory && !slice.lease) check_user_limit(job, *change.memory, config, jobs);
  if (!available_now) return std::nullopt;

  job.amend([&](Slice& changed) {
    if (under_mps && change.compute) {
      changed.earlier_compute = job.compute_held();
      changed.earlier_processes.clear();
      for (const auto& process : job.attached()) changed.earlier_processes.push_back(process.pid);
    }
    for (Grant& grant : changed.grants) {
      changed.whole = changed.whole && change.memory.value_or(grant.memory) >= grant.memory;
      grant.memory = change.memory.value_or(grant.memory);
      grant.compute = change.compute.value_or(grant.compute);
    }
  });
  std::vector<std::string> notes;
  if (change.memory) notes.push_back(describe_memory(job, *change.memory));
  if (change.compute) notes.push_back(describe_compute(slice, *change.compute));
  return notes;
}

}  // namespace gpuslice
