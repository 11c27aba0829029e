#include "metrics/exposition.h"

#include <fmt/core.h>

#include <cctype>

#include "base/text.h"

namespace gpuslice::metrics {
namespace {

// A double holds every size exactly, and fmt writes it without an exponent below 1e16.
using Value = std::optional<double>;

// One slice on one of its GPUs.
struct Share {
  const SliceStatus& slice;
  const GrantStatus& grant;
};

template <typename Subject>
struct Family {
  std::string_view name;  // It is a counter if this ends in _total.
  std::string_view help;
  Value (*value)(const Subject&);
};

template <typename Subject>
struct Labelled {
  Subject subject;
  std::string labels;
};

Value exactly(auto number) { return static_cast<double>(number); }
Value when(bool known, Value value) { return known ? value : std::nullopt; }
Value ratio(const std::optional<Percent>& percent) {
  return percent ? Value(percent->compute / double{kWholeGpu}) : std::nullopt;
}

constexpr Family<GpuStatus> kGpuFamilies[] = {
    {"gpu_healthy", "0 if the GPU has a fault, and otherwise 1.",
     [](auto& gpu) { return exactly(gpu.healthy); }},
    {"gpu_drained", "1 if an administrator has taken the GPU out of service, and otherwise 0.",
     [](auto& gpu) { return exactly(gpu.drained.has_value()); }},
    {"gpu_memory_total_bytes", "The GPU's memory.",
     [](auto& gpu) { return when(gpu.memory_total > 0, exactly(gpu.memory_total)); }},
    {"gpu_memory_usable_bytes", "Memory that can be divided into slices.",
     [](auto& gpu) { return when(gpu.memory_total > 0, exactly(gpu.memory_usable)); }},
    {"gpu_memory_granted_bytes", "Memory granted to slices.",
     [](auto& gpu) { return exactly(gpu.memory_granted); }},
    {"gpu_memory_free_bytes", "Memory that a new slice could have.",
     [](auto& gpu) { return exactly(gpu.memory_free); }},
    {"gpu_memory_unmanaged_bytes", "Memory held by programs outside gpuslice.",
     [](auto& gpu) { return when(gpu.healthy, exactly(gpu.memory_unmanaged)); }},
    {"gpu_compute_granted_ratio", "The sum of the slices' shares of compute.",
     [](auto& gpu) { return ratio(gpu.compute_granted); }},
    {"gpu_time_busy_ratio", "Share of recent time in which any kernel ran, on however few SMs.",
     [](auto& gpu) { return when(gpu.healthy, ratio(gpu.time_busy)); }},
    {"gpu_mps_running", "1 if the GPU's MPS daemon is running, and 0 if it is in any other state.",
     [](auto& gpu) { return gpu.mps ? exactly(gpu.mps->state == "running") : std::nullopt; }},
};

constexpr Family<Share> kSliceFamilies[] = {
    {"slice_memory_limit_bytes", "The slice's cap on this GPU.",
     [](auto& share) { return exactly(share.grant.memory_limit); }},
    {"slice_memory_used_bytes", "Memory that the slice holds on this GPU.",
     [](auto& share) { return exactly(share.grant.memory_used); }},
    {"slice_memory_peak_bytes", "The most memory that the slice has held on this GPU.",
     [](auto& share) { return exactly(share.grant.memory_peak); }},
    {"slice_refused_allocations_total", "Allocations refused because they would pass the cap.",
     [](auto& share) { return exactly(share.grant.refusals); }},
    {"slice_sms_granted_ratio", "Share of the GPU's SMs granted, in mode overlap.",
     [](auto& share) {
       return when(share.slice.mode == Mode::kOverlap, ratio(share.grant.compute_limit));
     }},
    {"slice_time_granted_ratio", "Share of the GPU's time granted, in mode isolated.",
     [](auto& share) {
       return when(share.slice.mode == Mode::kIsolated, ratio(share.grant.compute_limit));
     }},
    {"slice_time_busy_ratio", "Share of the GPU's recent time used, in mode isolated.",
     [](auto& share) { return ratio(share.grant.compute_used); }},
    {"slice_start_time_seconds", "When the slice was granted, since 1970.",
     [](auto& share) { return exactly(share.slice.started); }},
    {"slice_priority", "-1 for low, 0 for normal and 1 for high.",
     [](auto& share) { return exactly(static_cast<int>(share.slice.priority)); }},
    {"slice_suspended", "1 while the job is in host memory, and holds nothing on the GPU.",
     [](auto& share) {
       return when(share.slice.suspendable, exactly(share.slice.state == SliceState::kSuspended));
     }},
    {"slice_waiting_for_room", "1 while a suspended job waits in the queue.",
     [](auto& share) {
       return when(share.slice.suspendable,
                   exactly(share.slice.waiting_for.value_or("").starts_with("room")));
     }},
    {"slice_idle_seconds", "The time since the job's last GPU work.",
     [](auto& share) { return share.slice.idle_seconds; }},
    {"slice_suspensions_total", "Times that the job has been suspended.",
     [](auto& share) { return when(share.slice.suspendable, exactly(share.slice.suspensions)); }},
    {"slice_warnings", "How many warnings gpuslice ls has about the slice.",
     [](auto& share) { return exactly(share.slice.warnings.size()); }},
};

constexpr Family<UsageRow> kUserFamilies[] = {
    {"user_jobs_total", "Jobs that have ended.", [](auto& user) { return exactly(user.jobs); }},
    {"user_failed_jobs_total", "Jobs that are known to have ended with a status other than 0.",
     [](auto& user) { return exactly(user.failed); }},
    {"user_out_of_memory_jobs_total", "Jobs that failed after a refused allocation.",
     [](auto& user) { return exactly(user.out_of_memory); }},
    {"user_granted_gpu_seconds_total",
     "Time, weighted by the part of a GPU's memory that was granted.",
     [](auto& user) { return exactly(user.gpu_seconds); }},
    {"user_used_gpu_seconds_total",
     "Time, weighted by the part of a GPU's memory at each job's peak.",
     [](auto& user) { return exactly(user.used_gpu_seconds); }},
    {"user_busy_seconds_total", "Time for which kernels ran, in mode isolated.",
     [](auto& user) { return user.busy_seconds; }},
};

constexpr Family<Status> kNodeFamilies[] = {
    {"gpus_missing", "GPUs that the driver counts, but that did not answer when the agent started.",
     [](auto& status) { return exactly(status.missing_gpus.size()); }},
    {"queue_length", "Requests that wait for room.",
     [](auto& status) { return exactly(status.queued); }},
    {"queue_oldest_time_seconds", "When the oldest waiting request was made, since 1970.",
     [](auto& status) { return status.queue.empty() ? Value() : status.queue.front().since; }},
};

std::string format_labels(const Labels& labels) {
  std::vector<std::string> pairs;
  for (const auto& [name, value] : labels) {
    std::string& pair = pairs.emplace_back(name + "=\"");
    for (const char c : printable(value)) {
      if (c == '\\' || c == '"') pair += '\\';
      pair += c;
    }
    pair += '"';
  }
  return "{" + join(pairs, ",") + "}";
}

Labels identify(const GpuIndex& index, const GpuUuid& uuid) {
  return {{"gpu", index.text()}, {"uuid", uuid.text}};
}

// A scheduler's label keeps its name unless that is ours, Prometheus's, or not allowed.
void add_lease_label(Labels& labels, std::string name, const std::string& value) {
  const auto is_letter = [](char c) { return std::isalpha(static_cast<unsigned char>(c)) != 0; };
  std::ranges::replace_if(
      name, [&](char c) { return !is_letter(c) && (c < '0' || c > '9'); }, '_');
  constexpr std::string_view kReserved[] = {"job", "instance", "le", "quantile"};
  if (!is_letter(name[0]) || std::ranges::count(kReserved, name) > 0) name.insert(0, "lease_");
  while (labels.contains(name)) name.insert(0, "lease_");
  labels[name] = value;
}

template <typename Subject>
std::string samples(const Family<Subject>& family, const std::vector<Labelled<Subject>>& subjects) {
  std::string lines;
  for (const auto& [subject, labels] : subjects) {
    if (const Value value = family.value(subject)) {
      lines += fmt::format("gpuslice_{}{} {}\n", family.name, labels, *value);
    }
  }
  if (lines.empty()) return "";
  return fmt::format("# HELP gpuslice_{0} {1}\n# TYPE gpuslice_{0} {2}\n{3}", family.name,
                     family.help, family.name.ends_with("_total") ? "counter" : "gauge", lines);
}

}  // namespace

std::string expose(const Status& status) {
  std::vector<Labelled<GpuStatus>> gpus;
  for (const GpuStatus& gpu : status.gpus) {
    Labels labels = identify(gpu.index, gpu.uuid);
    labels["model"] = gpu.name;
    gpus.push_back({gpu, format_labels(labels)});
  }
  std::vector<Labelled<Share>> shares;
  for (const SliceStatus& slice : status.slices) {
    for (const GrantStatus& grant : slice.gpus) {
      Labels labels = identify(grant.index, grant.uuid);
      labels.insert({{"slice", slice.name},
                     {"user", slice.user},
                     {"mode", std::string(name_of(slice.mode))}});
      for (const auto& [name, value] : slice.labels) add_lease_label(labels, name, value);
      shares.push_back({{slice, grant}, format_labels(labels)});
    }
  }
  std::vector<Labelled<UsageRow>> users;
  users.reserve(status.users.size());
  for (const UsageRow& user : status.users)
    users.push_back({user, format_labels({{"user", user.user.value_or("")}})});
  const std::vector<Labelled<Status>> node{
      {{.queued = status.queued, .queue = status.queue, .missing_gpus = status.missing_gpus}, ""}};

  std::string text;
  for (const auto& family : kGpuFamilies) text += samples(family, gpus);
  for (const auto& family : kSliceFamilies) text += samples(family, shares);
  for (const auto& family : kUserFamilies) text += samples(family, users);
  for (const auto& family : kNodeFamilies) text += samples(family, node);
  return text;
}

}  // namespace gpuslice::metrics
