// Setting and reading a cgroup's cap on memory.
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "nvml/library.h"

namespace sim::nvml {
namespace {

struct Limits {
  const char* directory;
  uint64_t soft, hard;
};
struct LimitsAndUse : Limits {
  uint64_t used;
};

// Runs `body(machine, gpu, cgroup)`.
template <typename Body>
Return with_cgroup(Device device, const Limits* limits, Body body) {
  const auto open = [&](Machine& machine, int gpu) {
    if (!machine.has_cgroup_caps()) return kFunctionNotFound;
    if (limits->directory == nullptr) return kInvalidArgument;
    if (is_instance(gpu) || machine.mig_mode(gpu) == MigMode::kOn ||
        machine.choice(Knob::cgroup_backend) == "none" ||
        machine.choice(Knob::unified, gpu) == "integrated") {
      return kNotSupported;
    }
    struct statfs filesystem {};
    struct stat status {};
    if (statfs(limits->directory, &filesystem) != 0 || stat(limits->directory, &status) != 0 ||
        filesystem.f_type != CGROUP2_SUPER_MAGIC) {
      return kOperatingSystem;
    }
    const bool is_root =
        access((std::string(limits->directory) + "/cgroup.type").c_str(), F_OK) != 0;
    return is_root ? kNotSupported : body(machine, gpu, status.st_ino);
  };
  return with_device(device, open, limits);
}

Return add_cap(Machine& machine, int gpu, uint64_t cgroup, const Limits& limits) {
  if (machine.cap_of(gpu, 0) == nullptr) machine.forget_removed_cgroups(gpu);
  Cap* cap = machine.cap_of(gpu, 0);
  if (cap == nullptr) return kUnknown;
  for (Account& account : machine.used_accounts()) {
    if (machine.choice(Knob::cgroup_backend) == "misc" &&
        std::ranges::count(account.cgroups, cgroup) != 0) {
      account.gpus[gpu].before_cap = machine.balance(gpu, account.id).load();
    }
  }
  cap->soft = limits.soft;
  cap->hard = limits.hard;
  cap->cgroup = cgroup;
  return kSuccess;
}

}  // namespace

NVML_API Return nvmlDeviceSetMemoryLimits_v1(Device device, const Limits* limits) {
  return with_cgroup(device, limits, [&](Machine& machine, int gpu, uint64_t cgroup) {
    if (geteuid() != 0) return kNoPermission;
    sleep_for(machine.get(Knob::cgroup_cap_time, gpu));
    Cap* cap = machine.cap_of(gpu, cgroup);
    if (limits->soft == 0 && limits->hard == UINT64_MAX) {
      if (cap != nullptr) cap->cgroup = 0;
      return kSuccess;
    }
    if (limits->soft > limits->hard || limits->hard > machine.gpus[gpu].memory) {
      return kInvalidArgument;
    }
    if (machine.get(Knob::cgroup_caps_lost, gpu) != 0) return kSuccess;
    if (cap == nullptr) return add_cap(machine, gpu, cgroup, *limits);
    if (machine.choice(Knob::cgroup_backend) == "misc" &&
        machine.used_under(gpu, *cap) > limits->hard) {
      return kInvalidArgument;
    }
    cap->soft = limits->soft;
    cap->hard = limits->hard;
    return kSuccess;
  });
}

NVML_API Return nvmlDeviceGetMemoryLimits_v1(Device device, LimitsAndUse* out) {
  return with_cgroup(device, out, [&](Machine& machine, int gpu, uint64_t cgroup) {
    const Cap* cap = machine.cap_of(gpu, cgroup);
    if (cap == nullptr && machine.choice(Knob::cgroup_backend) == "misc") {
      return machine.choice(Knob::cgroup_uncapped) == "not_found" ? kNotFound : kNotSupported;
    }
    out->soft = cap != nullptr ? cap->soft.load() : 0;
    out->hard = cap != nullptr ? cap->hard.load() : UINT64_MAX;
    out->used = cap != nullptr ? machine.used_under(gpu, *cap) : 0;
    return kSuccess;
  });
}

}  // namespace sim::nvml
