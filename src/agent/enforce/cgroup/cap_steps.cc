#include "agent/enforce/cgroup/cap_steps.h"

#include "agent/enforce/cgroup/cgroups.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice {
namespace {

constexpr std::string_view kMadeCgroupPrefix = "gpuslice-";

CappedCgroup cgroup_for(const Slice& slice, pid_t caller) {
  const Cgroups cgroups = Cgroups::mounted();
  if (slice.lease && slice.lease->any_user) {
    if (!slice.lease->pod.empty()) return {cgroups.of_pod(slice.lease->pod)};
    throw Error(Code::kInvalid, "it is not known to be one pod's",
                "under DRA, have the pod's claim made from a ResourceClaimTemplate");
  }
  if (slice.lease || !slice.leader) return {cgroups.of_slurm_job(caller, slice.key)};
  if (slice.is_a_containers && slice.leader->pid == caller) {
    throw Error(Code::kInvalid, "the engine has yet to make the container's cgroup",
                "give the container a gpuslice.io device, in place of 'gpuslice run'");
  }
  // An engine has made that for the container, and expects to find it there.
  if (slice.is_a_containers) return {cgroups.of_container(slice.leader->pid)};
  return cgroups.for_job_of(slice.leader->pid, fmt::format("{}{}", kMadeCgroupPrefix, slice.id));
}

// A cap that is there already is not ours to replace, nor to take a job out of.
Failure cap_found_on(const std::string& directory, const std::vector<nvidia::Gpu>& gpus) {
  for (const nvidia::Gpu& gpu : gpus) {
    std::optional<Bytes> limit;
    failure_of([&] { limit = nvidia::cgroup_cap(gpu, directory).limit; });
    if (!limit) continue;
    return Error(Code::kInvalid,
                 fmt::format("{} already has a cap of {} on GPU {}", printable(directory),
                             format_size(*limit), gpu.index),
                 "ask whoever set that to take it off");
  }
  return {};
}

// Where the driver keeps the count itself, it refuses a cap below what is in use. So a job that has
// been shrunk is held to what it has, until it has less.
void put_cap_in_force(const nvidia::Gpu& gpu, const std::string& directory, Bytes limit) {
  const nvidia::CgroupCap found = nvidia::cgroup_cap(gpu, directory);
  const Bytes wanted = std::max(limit, found.limit ? std::min(found.used, *found.limit) : 0);
  if (found.limit == wanted) return;
  nvidia::set_cgroup_cap(gpu, directory, wanted);
  const std::optional<Bytes> kept = nvidia::cgroup_cap(gpu, directory).limit;
  if (kept && std::abs(*kept - wanted) < kMiB) return;  // It may count in pages.
  throw Error(Code::kGpuFault,
              fmt::format("a cap of {} on GPU {} reads back as {}", format_size(wanted), gpu.index,
                          kept ? format_size(*kept) : "none"));
}

void set_limit(const nvidia::Gpu& gpu, const std::string& directory, std::optional<Bytes> limit) {
  if (gpu.handle == nullptr) throw Error(Code::kGpuFault, gpu.uuid.text + " is not there");
  if (limit) return put_cap_in_force(gpu, directory, *limit);
  if (nvidia::cgroup_cap(gpu, directory).limit)
    nvidia::set_cgroup_cap(gpu, directory, std::nullopt);
}

void require_inside(const Cgroups& cgroups, const std::vector<Process>& leaders,
                    const std::string& directory) {
  for (const Process& process : leaders) {
    std::string place;
    failure_of([&] { place = cgroups.of_process(process.pid) + "/"; });
    if (!place.empty() && !place.starts_with(directory + "/") && process.alive()) {
      throw Error(Code::kInvalid, "its first process has left " + directory);
    }
  }
}

// A cgroup outlives its slice if the job left a process there that had nowhere to go back to. The
// kernel removes only those that have emptied since. IDs rise, so a later one is a new slice's.
void remove_leftovers(const std::string& parent, const std::set<SliceId>& running) {
  for (const std::string& name : list_directory(parent)) {
    if (!name.starts_with(kMadeCgroupPrefix)) continue;
    const auto id = parse_integer<SliceId>(name.substr(kMadeCgroupPrefix.size()));
    if (id && running.upper_bound(*id) != running.end() && !running.contains(*id)) {
      rmdir(fmt::format("{}/{}", parent, name).c_str());
    }
  }
}

}  // namespace

FoundCgroup find_cgroup(const Slice& slice, pid_t caller, const std::vector<nvidia::Gpu>& gpus) {
  const CappedCgroup cgroup = cgroup_for(slice, caller);
  const std::string& place = cgroup.origin.empty() ? cgroup.directory : cgroup.origin;
  return {cgroup, place, cap_found_on(place, gpus)};
}

void require_outside(pid_t pid, const std::vector<Slice>& capped) {
  std::string place;
  failure_of([&] { place = Cgroups::mounted().of_process(pid) + "/"; });
  for (const Slice& slice : capped) {
    if (!slice.cgroup || !place.starts_with(slice.cgroup->directory + "/")) continue;
    if (slice.leader && !slice.leader->alive()) continue;
    throw Error(
        Code::kInvalid,
        fmt::format("this process is in the cgroup of slice '{}', and the driver would hold "
                    "it to that slice's cap",
                    slice.name),
        "start it from elsewhere, or under 'systemd-run --user --scope'");
  }
}

void CapStep::operator()() const {
  const Cgroups cgroups = Cgroups::mounted();
  const std::string& directory = cgroup.directory;
  const bool is_wanted =
      std::ranges::any_of(limits, [](const auto& one) { return bool(one.second); });
  if (!(is_wanted && is_awaited) && !status_of(directory))
    return require_inside(cgroups, leaders, directory);
  if (is_wanted) cgroups.show_to_driver(directory);
  if (!newcomers.empty()) {
    remove_leftovers(parent_path(directory), running);
    make_directory(directory, 0755);
  }
  Failure failure;  // One GPU's must not leave a cap on the rest.
  for (const auto& one : limits) {
    Failure own = failure_of([&] { set_limit(one.first, directory, one.second); });
    if (!failure) failure = std::move(own);
  }
  if (!is_wanted && !cgroup.origin.empty()) cgroups.dissolve(cgroup);
  if (failure) throw Error(*failure);
  for (const Process& process : newcomers) {
    if (process.alive()) cgroups.move(process.pid, directory);
  }
  require_inside(cgroups, leaders, directory);
}

}  // namespace gpuslice
