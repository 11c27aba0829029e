#include "entry/container.h"

#include <sys/statvfs.h>

#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/installation.h"
#include "entry/enclosing.h"
#include "entry/library.h"
#include "ledger/terms.h"

namespace gpuslice {
namespace {

constexpr const char* kContainerLibrary = "/run/gpuslice-lib/libgpuslice-quota.so";

Mount writable(const std::string& container_path, const std::string& host_path) {
  return {.container_path = container_path, .host_path = host_path, .read_only = false};
}

std::vector<Mount> mounts_of_library(const std::string& library, const std::string& preload_list) {
  return {{kPreloadList, preload_list},
          {"/etc/ld-nix.so.preload", preload_list},  // for Nix's glibc
          {kContainerLibrary, library}};
}

// The directory is read-only, so that even root in the container cannot swap the agent's files.
void add_mounts_of_slice(const std::string& directory, std::vector<Mount>& mounts) {
  mounts.push_back({ledger::kContainerSlice, directory});
  mounts.push_back(writable(container_ledger(), directory + "/" + ledger::kLedgerFile));
}

std::string installed_preload_list() { return installed_library("gpuslice/ld.so.preload"); }

// The library sets these itself. They are here for a program that ignores /etc/ld.so.preload.
std::vector<Assignment> mps_limits(const Sizes& sizes, const HostPaths& host) {
  Slice slice{
      .grants = sizes.grants, .mode = sizes.mode, .mps_pipe_directory = host.mps_pipe_directory};
  slice.launch_percentage = slice.thread_percentage();
  std::vector<Assignment> variables = mps_variables(slice);
  // A runtime can set a container's variables, but cannot unset them.
  std::erase_if(variables, [](const Assignment& assignment) { return !assignment.value; });
  return variables;
}

}  // namespace

std::string container_ledger() {
  return fmt::format("{}/{}", ledger::kContainerSlice, ledger::kLedgerFile);
}

std::string ContainerFiles::library() const { return directory_ + "/" + kQuotaLibrary; }

std::string ContainerFiles::preload_list() const { return directory_ + "/ld.so.preload"; }

void ContainerFiles::install() const {
  if (struct statvfs volume{};
      statvfs(directory_.c_str(), &volume) == 0 && (volume.f_flag & ST_NOEXEC) != 0) {
    throw Error(Code::kInvalid,
                fmt::format("{} is mounted noexec, so pods could not load the quota library and "
                            "would have no limits",
                            directory_),
                "choose another --directory");
  }
  const std::string source = preloadable_quota_library();
  const auto contents = read_file(source, SIZE_MAX);
  if (!contents) throw_errno("read", source);
  replace_file(library(), *contents, 0755);
  replace_file(preload_list(), fmt::format("{}\n", kContainerLibrary), 0644);
}

void ContainerFiles::remove() const {
  remove_tree(library());
  remove_tree(preload_list());
}

Entry container_entry(const Sizes& sizes, const HostPaths& host) {
  Entry entry{.mounts = mounts_of_library(host.files.library(), host.files.preload_list())};
  add_mounts_of_slice(host.slice, entry.mounts);
  if (sizes.mode == Mode::kIsolated) {
    for (const Grant& grant : sizes.grants) {
      const std::string page = host.state.turn_page(grant.gpu);
      entry.mounts.push_back(writable(page, page));
    }
    return entry;
  }
  entry.variables = mps_limits(sizes, host);
  entry.mounts.push_back(writable(host.mps_pipe_directory, host.mps_pipe_directory));
  if (host.mps_shm) entry.mounts.push_back(writable("/dev/shm", *host.mps_shm));
  return entry;
}

Entry unsliced_container_entry(const HostPaths& host) {
  return {.mounts = {{"/run/gpuslice-lease", host.slice}}};
}

std::vector<Mount> library_mounts() {
  const std::string list = installed_preload_list();
  if (access(list.c_str(), R_OK) != 0) {
    throw Error(Code::kSystem, fmt::format("cannot read {}: {}", list, describe_errno(errno)),
                "reinstall gpuslice, since no container could be limited without it");
  }
  return mounts_of_library(loadable_quota_library(), list);
}

std::vector<Mount> slice_mounts(const std::string& slice_directory) {
  const std::optional<ledger::Terms> terms = terms_in(slice_directory);
  if (!terms) throw_errno("open the ledger of the slice", slice_directory);
  std::vector<Mount> mounts = library_mounts();
  const auto share = [&](const std::string& path) { mounts.push_back(writable(path, path)); };
  if (terms->mode == ledger::Mode::kOverlap) {
    share(terms->mps_pipe_directory.data());
  } else {
    for (std::size_t i = 0; i < terms->gpu_count; ++i) {
      share(fmt::format("{}/{}", terms->turns_directory.data(), terms->gpus.at(i).uuid.data()));
    }
  }
  add_mounts_of_slice(slice_directory, mounts);
  return mounts;
}

Mount slice_placeholder() {
  return {ledger::kContainerSlice, parent_path(installed_preload_list())};
}

// A mount is listed by its path within its filesystem, of which only the end is known here. That
// is enough, since a slice's number never repeats.
bool is_mounted(const std::string& slice_directory) {
  const std::string ending =
      fmt::format("/{}/{} ", base_name(parent_path(slice_directory)), base_name(slice_directory));
  // A busy node has thousands of processes that all see the same thousand mounts. A list starts
  // with a mount's ID, which no other namespace has; ns/mnt would need a capability to read.
  constexpr std::size_t kStart = 256;
  std::set<std::string> seen;
  return std::ranges::any_of(all_processes(), [&](const ProcessEntry& entry) {
    const std::string path = fmt::format("/proc/{}/mountinfo", entry.process.pid);
    const auto start = read_file(path, kStart);
    if (!start || seen.contains(*start)) return false;
    const auto mounts = read_file(path);
    if (mounts) seen.insert(mounts->substr(0, kStart));
    return mounts && mounts->find(ending) != std::string::npos;
  });
}

}  // namespace gpuslice
