#include "entry/container.h"

#include <sys/statvfs.h>

#include <set>

#include "base/error.h"
#include "base/files.h"
#include "entry/library.h"
#include "ledger/terms.h"

namespace gpuslice {
namespace {

constexpr const char* kContainerLibrary = "/run/gpuslice-lib/libgpuslice-quota.so";

Mount writable(const std::string& container_path, const std::string& host_path) {
  return {.container_path = container_path, .host_path = host_path, .read_only = false};
}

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
  const auto ledger_in = [](const std::string& path) { return path + "/" + ledger::kLedgerFile; };
  // The directory is read-only, so that even root in the container cannot swap the agent's files.
  Entry entry{.mounts = {{"/etc/ld.so.preload", host.files.preload_list()},
                         {"/etc/ld-nix.so.preload", host.files.preload_list()},  // for Nix's glibc
                         {kContainerLibrary, host.files.library()},
                         {ledger::kContainerSlice, host.slice},
                         writable(ledger_in(ledger::kContainerSlice), ledger_in(host.slice))}};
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
