// The agent's configuration: one YAML file, which may also be that of NVIDIA's device plugin.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/units.h"
#include "slices/mode.h"
#include "slices/user_limits.h"

namespace gpuslice {

struct MpsSettings {
  bool multi_user = false;  // one root server for every user, with no isolation between them
  bool keep_up = false;     // a daemon on every GPU that has no whole-GPU job, idle or not
  bool exclusive = false;   // EXCLUSIVE_PROCESS compute mode while a daemon runs
  std::chrono::milliseconds idle_timeout = std::chrono::seconds(60);
};

// What NVIDIA's plugin calls sharing.timeSlicing and sharing.mps.
struct Sharing {
  enum class Method { kNone, kTimeSlicing, kMps };
  Method method = Method::kNone;
  std::string resource = "nvidia.com/gpu";  // as advertised, so ending in ".shared" if renamed
  int replicas = 1;
  std::map<std::string, int> replicas_by_gpu;           // in place of that, by index or UUID
  std::map<std::string, int> replicas_by_mig_resource;  // as in nvidia.com/mig-1g.5gb
  bool fail_requests_greater_than_one = false;
};

// How GPUs reach pods, beyond `Sharing`.
struct KubernetesSettings {
  std::set<std::string> by_memory;  // GPUs offered by the GiB: indices, UUIDs, or "all"
  bool cap_time_slices = false;
  bool mount_mps_shm = false;

  enum class MigStrategy { kNone, kSingle, kMixed };
  MigStrategy mig_strategy = MigStrategy::kNone;

  // NVIDIA's flags.plugin.
  bool packed = false;
  bool list_in_variable = true;
  bool list_as_mounts = false;
  bool list_as_cdi_annotations = false;
  bool list_as_cdi_devices = false;
  bool list_by_index = false;
  std::string cdi_annotation_prefix = "cdi.k8s.io/";
  std::optional<std::string> device_root;  // set by passDeviceSpecs: under which the host has /dev
};

// Whether the driver also holds each slice to its cap, through the slice's cgroup.
enum class DriverCap { kOff, kRequired, kWherePossible };

struct Config {
  std::optional<Mode> mode;  // what `--mode auto` means; nothing leaves it to the agent
  MpsSettings mps;
  std::chrono::milliseconds stop_grace = std::chrono::seconds(10);
  bool stop_escapes = false;  // end a job's process that uses a GPU without the quota library
  UserLimits every_user;
  std::map<std::string, UserLimits> users;  // by name or uid; each replaces every_user
  std::map<std::string, UserLimits>
      groups;                           // by name or gid; for each member who is not in `users`
  std::set<std::string> excluded_gpus;  // indices, UUIDs, or "all"
  bool show_arguments = false;          // of each job's command, to every user
  std::chrono::days history_retention{365};
  std::optional<Bytes>
      host_reserve;  // what an integrated GPU leaves to the host; nothing is an eighth
  DriverCap driver_cap = DriverCap::kOff;
  Sharing sharing;
  KubernetesSettings kubernetes;

  // What was accepted but may not be what was meant, such as NVIDIA's settings that have no effect
  // here. Each names its line and key.
  std::vector<std::string> warnings;

  // In which pods get the replicas of sharing.mps, and GiBs of memory.
  Mode mode_of_capped_pods() const { return mode.value_or(Mode::kOverlap); }
};

// Both throw Error(kInvalid), naming the file, line and key.
Config parse_config(std::string_view text, const std::string& file_name);
Config load_config(const std::string& path);

// The meaning of a configuration: every setting by its key, defaults too, in one spelling.
using Settings = std::map<std::string, std::string>;
Settings settings_of(const Config& config);
std::string fingerprint(const Settings& settings);

// The reverse of settings_of, for a front end that has been told the agent's settings. That agent
// may be of another release, so an unknown key is ignored and a missing one has its default. Throws
// Error(kInvalid) for a value that this release cannot read.
Config config_of(const Settings& settings);

// A line for each key whose value differs.
std::vector<std::string> differences(const Settings& wanted, const Settings& in_force);

}  // namespace gpuslice
