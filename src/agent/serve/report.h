// The agent's state, as users see it.
#pragma once

#include "agent/observe/survey.h"
#include "protocol/status.h"

namespace gpuslice {

Timestamp timestamp_now();

// Without `gpu_states`, it leaves out the shares in force.
SliceStatus report_slice(const RunningSlice& running, const MonitoredGpus& gpus,
                         const UserNames& names, std::span<const GpuState> gpu_states = {});
std::vector<GpuStatus> report_gpus(const MonitoredGpus& gpus, const Survey& survey,
                                   const Enforcer& enforcer, RunningSlices& slices);

}  // namespace gpuslice
