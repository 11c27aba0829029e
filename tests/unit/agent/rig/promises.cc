#include "rig/promises.h"

#include "rig/machine.h"

namespace gpuslice::rig {
namespace {

// A real GPU's total in use is a little over its processes' sum. So the agent cannot tell this much
// draining memory from the driver's own, and does not wait for it.
constexpr Bytes kUnseenDrain = 24 * kMiB;

template <typename... Arguments>
void promise(bool is_kept, fmt::format_string<Arguments...> otherwise, Arguments&&... arguments) {
  if (is_kept) return;
  throw std::logic_error(fmt::format(otherwise, std::forward<Arguments>(arguments)...));
}

// Every job could take all that it is allowed, this instant, and the driver would have it to give.
void no_gpu_is_overbooked(Machine& machine) {
  for (FakeGpu& gpu : machine.gpus) {
    const int index = gpu.device().index.gpu;
    Bytes memory = gpu.taken() - std::min(gpu.draining(), kUnseenDrain);
    Compute compute = 0;
    for (const Job& job : machine.jobs) {
      for (std::size_t i = 0; job.has_room() && i < job.slice().grants.size(); ++i) {
        if (job.gpu(i) != index) continue;
        memory += job.allowance(i);
        compute += job.slice().grants[i].compute;
      }
    }
    promise(memory <= FakeGpu::kCapacity, "GPU {} is overbooked by {} MiB", index,
            (memory - FakeGpu::kCapacity) / kMiB);
    promise(compute <= kWholeGpu, "GPU {}'s compute is overbooked", index);
  }
}

void no_live_job_is_forgotten(Machine& machine) {
  for (const Job& job : machine.jobs) {
    if (!job.is_running() || !machine.has_agent()) continue;
    promise(machine.agent_knows(job.slice().id), "{} has been forgotten", job.name());
  }
}

void no_working_daemon_is_stopped_under_a_job(Machine& machine) {
  for (const Job& job : machine.jobs) {
    promise(!job.is_running() || !machine.mps.was_stopped_while_well(job.mps_server()),
            "MPS was stopped under {}, though it worked", job.name());
  }
}

}  // namespace

void check_promises(Machine& machine) {
  no_gpu_is_overbooked(machine);
  no_live_job_is_forgotten(machine);
  no_working_daemon_is_stopped_under_a_job(machine);
}

}  // namespace gpuslice::rig
