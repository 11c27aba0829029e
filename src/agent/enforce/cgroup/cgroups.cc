#include "agent/enforce/cgroup/cgroups.h"

#include <linux/bpf.h>
#include <sys/syscall.h>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice {
namespace {

constexpr const char* kDriversControllers[] = {"dmem", "misc"};
constexpr const char* kUseAScope =
    "start it under 'systemd-run --user --scope -p TasksMax=infinity', which gives it one";

std::string read_control(const std::string& path) {
  if (auto text = read_file(path, SIZE_MAX)) return *std::move(text);
  throw_errno("read", path);
}

void write_control(const std::string& path, std::string_view text) {
  write_all(open_file(path, O_WRONLY | O_APPEND).get(), text, path);
}

bool has_word(const std::string& path, std::string_view word) {
  return std::ranges::count(words(read_control(path)), word) != 0;
}

bool is_cgroup(const std::string& directory) {
  const auto status = status_of(directory);
  return status && S_ISDIR(status->st_mode);
}

bool is_alone_in(const std::string& directory, pid_t pid) {
  const auto is_child = [&](const std::string& name) { return is_cgroup(directory + "/" + name); };
  return words(read_control(directory + "/cgroup.procs")) == std::vector{std::to_string(pid)} &&
         std::ranges::none_of(list_directory(directory), is_child);
}

// As in "max", "max 100000" and "8:0 rbps=max wbps=max". Some kernels spell it as a huge number.
bool is_no_limit(const std::string& line) {
  const std::vector<std::string> parts = words(line);
  const auto is_max = [](const std::string& part) { return part.ends_with("max"); };
  return parts.empty() || parts[0] == "max" || parse_integer<Bytes>(parts[0]) > (Bytes{1} << 62) ||
         (parts.size() > 1 && std::all_of(parts.begin() + 1, parts.end(), is_max));
}

// Version 2 has no files for limits on devices and the network: they are programs.
bool has_filters(const std::string& directory) {
  const Fd cgroup = open_file(directory, O_RDONLY | O_DIRECTORY);
  for (const bpf_attach_type kind :
       {BPF_CGROUP_DEVICE, BPF_CGROUP_INET_INGRESS, BPF_CGROUP_INET_EGRESS, BPF_CGROUP_SYSCTL,
        BPF_CGROUP_INET_SOCK_CREATE, BPF_CGROUP_INET4_BIND, BPF_CGROUP_INET6_BIND,
        BPF_CGROUP_INET4_CONNECT, BPF_CGROUP_INET6_CONNECT}) {
    bpf_attr question{};
    question.query = {.target_fd = static_cast<__u32>(cgroup.get()), .attach_type = kind};
    if (syscall(SYS_bpf, BPF_PROG_QUERY, &question, sizeof question) == 0) {
      if (question.query.prog_cnt != 0) return true;
    } else if (errno == EPERM || is_shortage(errno)) {  // Otherwise this kernel has none.
      throw_errno("look for the filters of", directory);
    }
  }
  return false;
}

// What a process would lose by moving from this cgroup to one beside it; empty if nothing.
std::string own_limit_of(const std::string& directory) {
  if (directory.ends_with(".service")) return "is a service's, which has to stop it";
  for (const std::string& name : list_directory(directory)) {
    const bool is_limit = name.ends_with(".max") || name.ends_with(".high") ||
                          name == "cpuset.cpus" || name == "cpuset.mems";
    const std::string path = fmt::format("{}/{}", directory, name);
    if (is_limit && !std::ranges::all_of(split(read_control(path), '\n'), is_no_limit)) {
      return "has a limit in " + name;
    }
  }
  return has_filters(directory) ? "filters devices or the network" : "";
}

// kubelet's two cgroup drivers call it podUID and kubepods-CLASS-podU_I_D.slice.
std::optional<std::string> find_pod(const std::string& directory, const std::string& uid,
                                    int depth) {
  for (std::string name : depth > 0 ? list_directory(directory) : std::vector<std::string>()) {
    std::string path = fmt::format("{}/{}", directory, name);
    if (!is_cgroup(path)) continue;
    std::ranges::replace(name, '_', '-');
    if (name == "pod" + uid || name.ends_with("-pod" + uid + ".slice")) return path;
    if (auto found = find_pod(path, uid, depth - 1)) return found;
  }
  return std::nullopt;
}

}  // namespace

Cgroups Cgroups::mounted() {
  for (const std::string& line : split(read_control("/proc/self/mountinfo"), '\n')) {
    const std::vector<std::string> fields = words(line);
    if (line.find(" - cgroup2 ") != line.npos && fields.at(3) == "/" &&
        status_of(fields.at(4) + "/cgroup.controllers")) {  // or another mount covers it
      return {fields.at(4), "/proc"};
    }
  }
  throw Error(Code::kNotFound, "cgroup v2 is not mounted");
}

std::string Cgroups::of_process(pid_t pid) const {
  std::optional<std::string> path;
  for (const std::string& line :
       words(read_control(fmt::format("{}/{}/cgroup", proc_, pid)), "\n")) {
    const std::vector<std::string> fields = split(line, ':');
    if (line.starts_with("0::")) path = line.substr(3);
    if (fields.size() > 2 && std::ranges::count(words(fields[1], ","), "misc") != 0) {
      throw Error(Code::kInvalid, "the misc controller is mounted as cgroup v1",
                  "boot with cgroup v2 alone");
    }
  }
  if (!path || path->starts_with("/..")) {
    throw Error(Code::kNotFound, "its cgroup is outside the agent's cgroup namespace");
  }
  return path == "/" ? root_ : root_ + *path;
}

std::string Cgroups::of_container(pid_t leader) const {
  std::string directory = of_process(leader);
  if (directory != root_ && is_alone_in(directory, leader)) return directory;
  throw Error(Code::kNotFound, "the engine has given the container no cgroup v2 of its own");
}

// Slurm calls it job_ID, or from 25.11 by a name that says nothing of the ID.
std::string Cgroups::of_slurm_job(pid_t task, const std::string& key) const {
  const std::string directory = of_process(task);
  if (const std::size_t step = directory.find("/step_");
      step != directory.npos && step > root_.size()) {
    std::string job = directory.substr(0, step);
    const std::string name(base_name(job));
    const auto status = status_of(job);
    const bool is_anothers = name.starts_with("job_") && !key.ends_with("-" + name.substr(4));
    if (status && status->st_uid == geteuid() && !is_anothers) return job;
    throw Error(Code::kInvalid, printable(job) + " is not the cgroup that Slurm made for it");
  }
  throw Error(Code::kNotFound, "Slurm has given it no cgroup v2",
              "set ProctrackType=proctrack/cgroup and CgroupPlugin=cgroup/v2");
}

std::string Cgroups::of_pod(const std::string& uid) const {
  constexpr int kDeepest = 6;  // kubelet's three levels, under a --cgroup-root
  for (int depth = 2; depth <= kDeepest; ++depth) {
    if (auto found = find_pod(root_, uid, depth)) return *std::move(found);
  }
  throw Error(Code::kNotFound, fmt::format("no cgroup v2 is named for pod {}", printable(uid)),
              "let the agent see the node's /sys/fs/cgroup");
}

// A cgroup below the process's would keep all of its limits. But only the root can have both
// processes and children with controllers, so elsewhere the new one has to go beside it.
CappedCgroup Cgroups::for_job_of(pid_t leader, const std::string& name) const {
  const std::string own = of_process(leader);
  if (own == root_) return {.directory = own + "/" + name, .origin = own};
  if (is_alone_in(own, leader)) return {.directory = own};
  if (const std::string limit = own_limit_of(own); !limit.empty()) {
    throw Error(Code::kInvalid,
                fmt::format("it has no cgroup of its own, and cannot leave {}, which {}",
                            printable(own), limit),
                kUseAScope);
  }
  return {.directory = parent_path(own) + "/" + name, .origin = own};
}

// A kernel with neither controller gives the driver nothing to count by, and the driver says so.
void Cgroups::show_to_driver(const std::string& directory) const {
  if (directory == root_) return;
  const std::string parent = parent_path(directory);
  for (const char* controller : kDriversControllers) {
    if (!has_word(root_ + "/cgroup.controllers", controller) ||
        has_word(parent + "/cgroup.subtree_control", controller)) {
      continue;
    }
    if (status_of(parent + "/cgroup.type") && !read_control(parent + "/cgroup.procs").empty()) {
      throw Error(
          Code::kInvalid,
          fmt::format("{} has processes, so the cgroups below it cannot have the {} controller",
                      printable(parent), controller),
          "move them to a cgroup below it");
    }
    show_to_driver(parent);
    write_control(parent + "/cgroup.subtree_control", fmt::format("+{}\n", controller));
  }
}

void Cgroups::move(pid_t pid, const std::string& directory) const {
  write_control(directory + "/cgroup.procs", fmt::format("{}\n", pid));
}

void Cgroups::dissolve(const CappedCgroup& cgroup) const {
  // They may be starting others meanwhile.
  for (int tries = 0; rmdir(cgroup.directory.c_str()) != 0 && errno != ENOENT; ++tries) {
    if (errno != EBUSY || tries == 100) throw_errno("remove", cgroup.directory);
    if (!is_cgroup(cgroup.origin)) return;
    const Fd origin = open_file(cgroup.origin + "/cgroup.procs", O_WRONLY);
    for (const std::string& pid : words(read_control(cgroup.directory + "/cgroup.procs"))) {
      std::ignore = write(origin.get(), pid.data(), pid.size());  // It may have ended.
    }
  }
}

}  // namespace gpuslice
