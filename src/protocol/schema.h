// The name of every field in JSON. describe(value, field) calls field(name, member) for each.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "protocol/batch_report.h"
#include "protocol/messages.h"
#include "protocol/records.h"

namespace gpuslice::protocol {

template <typename Message>
inline constexpr std::string_view kType;
template <>
inline constexpr std::string_view kType<Acquire> = "acquire";
template <>
inline constexpr std::string_view kType<Lookup> = "lookup";
template <>
inline constexpr std::string_view kType<Release> = "release";
template <>
inline constexpr std::string_view kType<Relabel> = "relabel";
template <>
inline constexpr std::string_view kType<Stop> = "stop";
template <>
inline constexpr std::string_view kType<Resize> = "resize";
template <>
inline constexpr std::string_view kType<Suspend> = "suspend";
template <>
inline constexpr std::string_view kType<Resume> = "resume";
template <>
inline constexpr std::string_view kType<Query> = "query";
template <>
inline constexpr std::string_view kType<SetDrained> = "set_drained";
template <>
inline constexpr std::string_view kType<AskUsage> = "ask_usage";
template <>
inline constexpr std::string_view kType<UsageReport> = "usage";
template <>
inline constexpr std::string_view kType<AskConfiguration> = "ask_configuration";
template <>
inline constexpr std::string_view kType<Retire> = "retire";
template <>
inline constexpr std::string_view kType<Granted> = "granted";
template <>
inline constexpr std::string_view kType<Waiting> = "waiting";
template <>
inline constexpr std::string_view kType<Done> = "done";
template <>
inline constexpr std::string_view kType<Status> = "status";
template <>
inline constexpr std::string_view kType<Configuration> = "configuration";
template <>
inline constexpr std::string_view kType<Failure> = "failure";

void describe_member(const char* name, auto& member, auto& field) { field(name, member); }
// The first release knew an index as one number.
void describe_member(const char* name, GpuIndex& index, auto& field) {
  field(name, index.gpu);
  field("instance", index.instance);
}

// A member's name is its name in JSON, so renaming one breaks the formats. tests/unit/formats
// holds a sample of each, which catches that.
#define GPUSLICE_FIELD(member) describe_member(#member, value.member, field);
#define GPUSLICE_SCHEMA(Type, ...)                                         \
  void describe(Type& value, auto&& field) {                               \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(GPUSLICE_FIELD, __VA_ARGS__)) \
  }

GPUSLICE_SCHEMA(Fraction, numerator, denominator)
GPUSLICE_SCHEMA(Process, pid, start_time)
GPUSLICE_SCHEMA(GpuSize, memory, compute)
GPUSLICE_SCHEMA(Demand, memory, compute, share, gpu_count, gpus, visible_gpus, mode, preferred_mode,
                processes, burst, priority, suspendable, suspend_idle, placement, in_a_sweep, sizes)
GPUSLICE_SCHEMA(Lease, uid, gid, anchor, any_user, enforced, pod)
GPUSLICE_SCHEMA(Container, leader, uid, gid)
GPUSLICE_SCHEMA(Request, key, name, command, demand, wait, lease, fingerprint, labels, needs,
                container, keep)
GPUSLICE_SCHEMA(Grant, gpu, memory, compute)
GPUSLICE_SCHEMA(CappedCgroup, directory, origin, proven)
GPUSLICE_SCHEMA(Slice, id, key, name, command, uid, gid, leader, lease, released, labels, grants,
                whole, mode, mode_reason, processes, burst, directory, mps_pipe_directory,
                launch_percentage, fingerprint, incident, earlier_compute, earlier_processes,
                priority, suspendable, suspend_idle, is_a_containers, keep, run_time, family,
                shares_memory, cgroup)

GPUSLICE_SCHEMA(MigInstance, parent, gpu_instance, compute_instance, profile, device_nodes,
                mps_clients)
GPUSLICE_SCHEMA(ProgramStatus, pid, memory_used, user, command)
GPUSLICE_SCHEMA(MpsStatus, state, pipe_directory, memory_used, problem)
GPUSLICE_SCHEMA(GpuStatus, uuid, index, minor, name, memory_total, memory_usable, memory_granted,
                memory_free, memory_unmanaged, compute_granted, time_busy, healthy, problem, mps,
                unmanaged, drained, mig, memory_left_to_host, compute_capability, driver_version,
                cuda_version, pci_bus_id, why_no_driver_cap)
GPUSLICE_SCHEMA(GrantStatus, uuid, index, memory_limit, memory_used, memory_peak, refusals,
                compute_limit, compute_used, compute_in_force, held_seconds, memory_refused,
                memory_needed, gpu_seconds, used_gpu_seconds, busy_seconds)
GPUSLICE_SCHEMA(SliceStatus, name, user, state, mode, mode_reason, burst, processes, pids, command,
                started, ended, lease, fingerprint, labels, warnings, gpus, priority, suspendable,
                suspend_idle_seconds, idle_seconds, waiting_for, memory_on_host, suspensions,
                suspended_seconds, id, uid, exit_status, seconds_left, family, stopped, enforced_by)
GPUSLICE_SCHEMA(QueuedStatus, name, user, wants, reason, since, priority)
GPUSLICE_SCHEMA(UsageRow, user, name, gpu, uuid, jobs, failed, out_of_memory, gpu_seconds,
                used_gpu_seconds, busy_seconds, memory_peak)
GPUSLICE_SCHEMA(UsageReport, since, rows, notes)
GPUSLICE_SCHEMA(BatchReport::Line, line, command, status, exit_status, reason, attempts, seconds,
                memory_limit, memory_peak, refusals, memory_refused, memory_needed, log)
GPUSLICE_SCHEMA(BatchReport, seconds, lines)
GPUSLICE_SCHEMA(Status, gpus, slices, queued, queue, missing_gpus, users)

GPUSLICE_SCHEMA(Acquire, request)
GPUSLICE_SCHEMA(Lookup, key, as_member)
GPUSLICE_SCHEMA(Release, key)
GPUSLICE_SCHEMA(Relabel, key, labels)
GPUSLICE_SCHEMA(StopTerms, grace, main_only)
GPUSLICE_SCHEMA(Stop, name, terms, all)
GPUSLICE_SCHEMA(Resize, name, memory, compute)
GPUSLICE_SCHEMA(Suspend, name)
GPUSLICE_SCHEMA(Resume, name, wait)
GPUSLICE_SCHEMA(Query, ended_too, name)
GPUSLICE_SCHEMA(SetDrained, gpu, reason)
GPUSLICE_SCHEMA(AskUsage, since, by)
void describe(AskConfiguration&, auto&&) {}
void describe(Retire&, auto&&) {}
GPUSLICE_SCHEMA(Granted, slice)
GPUSLICE_SCHEMA(Waiting, reason, is_moving)
GPUSLICE_SCHEMA(Done, notes)
GPUSLICE_SCHEMA(Configuration, fingerprint, settings, pending, rejected, changing, features)
GPUSLICE_SCHEMA(Failure, code, cause, next_step)

GPUSLICE_SCHEMA(Suspension, state, until_resumed, since)
GPUSLICE_SCHEMA(Meter::Gpu, gpu_seconds, used_gpu_seconds, busy_seconds)
GPUSLICE_SCHEMA(Meter, read_at, seconds, gpus, exit_status)
GPUSLICE_SCHEMA(VacancyRecord, boot, slice, until)
GPUSLICE_SCHEMA(DrainRecord, gpu, reason)
GPUSLICE_SCHEMA(SliceRecord, boot, slice, stopping, suspension, suspensions, suspended_seconds,
                stop_terms, meter, was_stopped)
GPUSLICE_SCHEMA(DaemonRecord::Gpu, uuid, compute_mode_found, server_nvml_pid)
GPUSLICE_SCHEMA(DaemonRecord, boot, gpus, uid, gid, multi_user, exclusive, proven, server)
GPUSLICE_SCHEMA(KeptRoom, gpu, holder, since)
GPUSLICE_SCHEMA(QueueRecord::Place, ticket, uid, key, since, caller)
GPUSLICE_SCHEMA(QueueRecord, boot, joined, left, served, kept)
GPUSLICE_SCHEMA(HistoryRecord, slice)

}  // namespace gpuslice::protocol
