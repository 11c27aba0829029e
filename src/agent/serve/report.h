// The agent's state, as users see it.
#pragma once

#include "agent/observe/survey.h"
#include "protocol/status.h"

namespace gpuslice {

Timestamp timestamp_now();
Timestamp started_at(const Slice& slice);

// The pacer's figure, or else NVML's if it can tell the job's processes from the rest.
std::optional<Percent> compute_used(const RunningSlice& running, std::size_t position,
                                    const MonitoredGpus& gpus);

// Without `gpu_states`, it leaves out the shares in force.
SliceStatus report_slice(const RunningSlice& running, const MonitoredGpus& gpus,
                         const UserNames& names, std::span<const GpuState> gpu_states = {});
SliceStatus report_vacancy(const Vacancy& vacancy, const MonitoredGpus& gpus,
                           const UserNames& names, const Loop& loop);
std::vector<GpuStatus> report_gpus(const MonitoredGpus& gpus, const Survey& survey,
                                   const Enforcer& enforcer, RunningSlices& slices);

// Leaves only the program of each command that is not the reader's own.
void hide_arguments(Status& status, uid_t reader, const UserNames& names);

}  // namespace gpuslice
