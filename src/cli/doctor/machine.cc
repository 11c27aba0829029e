#include <sys/stat.h>

#include "base/background_call.h"
#include "base/cold_start.h"
#include "base/files.h"
#include "base/installation.h"
#include "base/text.h"
#include "cli/doctor/checks.h"
#include "client/client.h"
#include "client/visibility.h"
#include "config/config.h"
#include "entry/enclosing.h"
#include "entry/library.h"
#include "mps/daemon.h"
#include "nvidia/nvml.h"

namespace gpuslice::cli {
namespace {

constexpr Milliseconds kTimeout = 5s;
constexpr const char* kRevive =
    "look for Xid errors in dmesg; the GPU may need 'nvidia-smi --gpu-reset', or a reboot";

constexpr const char* kGainAccess =
    "run gpuslice as a user, or in a container, that may open all of that GPU's device nodes";
constexpr const char* kDivide =
    "make instances with 'nvidia-smi mig -cgi PROFILE -C', or turn MIG off";

template <typename Answer>
Answer await(BackgroundCall<Answer> call, Deadline deadline) {
  if (auto answer = call.result(deadline)) return *std::move(answer);
  throw Error(Code::kGpuFault, "the driver does not answer");
}

// Whether `check` passed. What it throws is a problem.
template <typename Check>
bool passes(Findings& findings, const char* default_fix, const Check& check) {
  try {
    check();
    return true;
  } catch (const Error& error) {
    findings.problem(error.cause(), error.next_step().empty() ? default_fix : error.next_step());
    return false;
  }
}

struct Gpu : nvidia::Gpu {
  std::optional<nvidia::ComputeMode> mode;  // nothing if it does not answer
};

std::vector<Gpu> check_gpus(Findings& findings) {
  std::vector<Gpu> gpus;
  std::vector<BackgroundCall<nvidia::ComputeMode>> modes;
  const std::vector<nvidia::Gpu> found =
      await(BackgroundCall(nvidia::discover_gpus), Deadline(kColdStart));
  for (const nvidia::Gpu& gpu : found) {
    gpus.push_back({gpu});
    modes.emplace_back([gpu] {
      nvidia::read_memory(gpu);
      return nvidia::compute_mode(gpu);
    });
  }
  for (const int index : nvidia::missing_gpus(found)) {
    findings.problem(fmt::format("GPU {} is lost, or a cgroup hides it", index), kRevive);
  }
  const Deadline deadline(kTimeout);
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    Gpu& gpu = gpus[i];
    try {
      gpu.mode = await(std::move(modes[i]), deadline);
    } catch (const Error& error) {
      findings.problem(fmt::format("GPU {}: {}", gpu.index, error.cause()),
                       error.code() == Code::kDenied ? kGainAccess : kRevive);
    }
  }
  return gpus;
}

// CUDA can fail where NVML works, as when nvidia-uvm is not loaded.
void check_cuda() {
  Command probe{{installed_program("gpusliced"), "probe"}, mps::clean_environment()};
  probe.environment.set(mps::kPipeVariable, "/dev/null");
  const Outcome outcome = run(probe, Deadline(kColdStart));
  if (outcome.status == 0 && !outcome.out.empty()) return;
  throw Error(Code::kNoDriver,
              fmt::format("CUDA does not start: {}", !outcome.status       ? "it gives no answer"
                                                     : outcome.status == 0 ? "it finds no GPU"
                                                                           : trim(outcome.err)));
}

std::vector<Gpu> check_driver(Findings& findings, bool can_probe) {
  findings.begin("driver");
  std::vector<Gpu> gpus;
  if (!passes(findings, kRevive, [&] { gpus = check_gpus(findings); })) return {};
  const int version = nvidia::cuda_version();
  findings.ok(fmt::format("{} GPU{}, CUDA {}.{}", gpus.size(), gpus.size() == 1 ? "" : "s",
                          version / 1000, version % 1000 / 10));
  if (constexpr int kHasTerminateClient = 11070; version < kHasTerminateClient) {
    findings.warning("before CUDA 11.7, MPS cannot stop one job without risk to its neighbours",
                     "upgrade to driver 515 or later, or use --mode isolated");
  }
  if (!can_probe || !std::ranges::all_of(gpus, [](const Gpu& gpu) { return bool(gpu.mode); })) {
    return gpus;
  }
  passes(findings, "install the libcuda.so.1 of this driver, and run 'nvidia-modprobe -u -c 0'",
         [&] {
           check_cuda();
           if (const auto visible = visible_gpus(); visible && visible->empty()) {
             throw Error(Code::kInvalid, "CUDA_VISIBLE_DEVICES hides every GPU", "unset it");
           }
         });
  return gpus;
}

bool check_paths(Findings& findings, const StateDirectory& state) {
  findings.begin("paths");
  const std::string agent = installed_program("gpusliced");
  const bool has_agent = access(agent.c_str(), X_OK) == 0;
  if (!has_agent) {
    findings.problem(fmt::format("cannot run {}: {}", agent, describe_errno(errno)),
                     "reinstall gpuslice, and keep its bin and lib directories together");
  }
  passes(findings, "reinstall gpuslice",
         [&] { findings.ok("the quota library is " + preloadable_quota_library()); });
  const std::string fix = fmt::format("set {} to a private directory", StateDirectory::kVariable);
  passes(findings, fix.c_str(), [&] {
    std::string existing = state.path();
    while (existing != "/" && access(existing.c_str(), F_OK) != 0) existing = parent_path(existing);
    if (state.allows_agent_on_demand()) {
      if (existing == state.path()) state.claim();
      if (access((existing + "/").c_str(), W_OK) != 0) throw_errno("write in", existing);
    }
    findings.ok("the state directory is " + state.path());
  });
  passes(findings, "run gpuslice from outside the slice", refuse_to_nest);
  return has_agent;
}

// The first part of the path that keeps other users out.
std::optional<std::string> closed_to_others(const std::string& path, mode_t needed = S_IROTH) {
  if (path != "/") {
    if (auto above = closed_to_others(parent_path(path), S_IXOTH)) return above;
  }
  struct stat status {};
  const bool is_closed = stat(path.c_str(), &status) == 0 && (status.st_mode & needed) == 0;
  return is_closed ? std::optional(path) : std::nullopt;
}

void check_permissions(Findings& findings) {
  findings.begin("permissions");
  std::vector<std::string> closed;
  for (const std::string& name : list_directory("/dev")) {
    const bool is_needed = name == "nvidiactl" || name == "nvidia-uvm" ||
                           (name.starts_with("nvidia") && parse_integer<int>(name.substr(6)));
    const std::string path = "/dev/" + name;
    if (is_needed && access(path.c_str(), R_OK | W_OK) != 0 && errno == EACCES) {
      closed.push_back(path);
    }
  }
  std::ranges::sort(closed);
  const auto barrier = geteuid() == 0 ? closed_to_others(installed_quota_library()) : std::nullopt;
  if (!closed.empty()) {
    findings.problem("this user cannot open " + join(closed, ", "),
                     "join the group that owns them (see 'ls -l /dev/nvidia*'), and log in again");
  } else if (barrier) {
    findings.warning(fmt::format("other users cannot load the quota library past {}", *barrier),
                     fmt::format("run 'chmod o+rX {}', or install gpuslice elsewhere", *barrier));
  } else {
    findings.ok("nothing closes the GPUs to this user");
  }
}

Status check_agent(Findings& findings, const StateDirectory& state) {
  findings.begin("agent");
  const Client client(state, StartAgent::kNever);
  try {
    const protocol::Configuration configuration = client.configuration(Deadline(kTimeout));
    Status status = client.status();
    findings.ok(fmt::format("it answers, and has {} slice{}", status.slices.size(),
                            status.slices.size() == 1 ? "" : "s"));
    if (configuration.rejected) {
      findings.problem("it has rejected its configuration: " + *configuration.rejected,
                       "correct the file, which the agent then reloads");
    }
    for (const int index : status.missing_gpus) {
      findings.problem(fmt::format("it started without GPU {}", index),
                       "restart it once that GPU works; running jobs are not affected");
    }
    for (const GpuStatus& gpu : status.gpus) {
      if (gpu.healthy || (gpu.mps && gpu.mps->problem)) continue;
      findings.problem(
          fmt::format("it grants nothing on GPU {}: {}", gpu.index, gpu.problem.value_or("")),
          gpu.memory_total == 0 && gpu.problem.value_or("").find("MIG") != std::string::npos
              ? kDivide
              : kRevive);
    }
    return status;
  } catch (const Error& error) {
    if (error.code() == Code::kUnavailable && state.allows_agent_on_demand()) {
      findings.ok("none is running, and the first job will start one");
    } else {
      const std::string& fix = error.next_step();
      findings.problem(error.cause(), fix.empty()
                                          ? fmt::format("check {}, and the permissions of {}",
                                                        StateDirectory::kVariable, state.path())
                                          : fix);
    }
    return {};
  }
}

void check_mps(Findings& findings, const StateDirectory& state, const Status& status) {
  findings.begin("MPS");
  try {
    const std::string program = mps::control_program();
    const std::string server = mps::server_program();
    mps::check_pipe_length(state.daemons() + "/01234567/pipe");  // as the agent names them
    findings.ok(fmt::format("the control program is {}, and the server {}", program, server));
  } catch (const Error& error) {
    findings.warning(error.cause() + ", so jobs can only take turns",
                     error.code() == Code::kMps
                         ? error.next_step()
                         : fmt::format("set {} to a shorter path", StateDirectory::kVariable));
  }
  for (const GpuStatus& gpu : status.gpus) {
    if (!gpu.mps || !gpu.mps->problem) continue;
    findings.problem(fmt::format("it fails on GPU {}: {}", gpu.index, *gpu.mps->problem),
                     fmt::format("read its logs in {}/log, and meanwhile use --mode isolated",
                                 parent_path(gpu.mps->pipe_directory)));
  }
  const std::string other = variable(mps::kPipeVariable).value_or("/tmp/nvidia-mps");
  if (!other.starts_with(state.daemons()) && mps::Daemon(mps::Site{other}).instance()) {
    findings.warning(
        fmt::format("another daemon runs at {}, and its server would take turns with gpuslice's",
                    other),
        fmt::format("run 'gpuslice mps stop --pipe-dir {}' as its user", shell_quote(other)));
  }
}

void check_enforcers(Findings& findings, const StateDirectory& state, const Status& status) {
  findings.begin("limits");
  std::map<std::string, std::vector<std::string>> names_by_enforcers;
  for (const SliceStatus& slice : status.slices) {
    if (slice.state == SliceState::kKept) continue;
    names_by_enforcers[join(slice.enforced_by, ", ")].push_back(slice.name);
  }
  for (const auto& [enforcers, names] : names_by_enforcers) {
    findings.ok(printable(
        fmt::format("{}: {}", join(names, ", "),
                    enforcers.empty() ? "no limits to enforce" : "enforced by " + enforcers)));
  }

  DriverCap setting = DriverCap::kOff;
  if (!status.gpus.empty()) {
    passes(findings, "run 'gpuslice doctor' again", [&] {
      setting =
          config_of(Client(state, StartAgent::kNever).configuration(Deadline(kTimeout)).settings)
              .driver_cap;
    });
  }
  if (setting == DriverCap::kOff)
    return findings.ok("the driver's own cap is off (gpuslice.driverCap)");
  bool all_can = true;
  for (const GpuStatus& gpu : status.gpus) {
    if (!gpu.why_no_driver_cap) continue;
    all_can = false;
    const std::string text =
        fmt::format("GPU {} cannot have the driver's cap: {}", gpu.index, *gpu.why_no_driver_cap);
    if (setting == DriverCap::kRequired) {
      findings.problem(text + "; so it is granted only whole",
                       "set gpuslice.driverCap to wherePossible");
    } else {
      findings.warning(text, "nothing, if the quota library is enough there");
    }
  }
  if (!all_can) return;
  constexpr const char* kTry = "run 'gpuslice selftest --only driver-cap'";
  const auto controllers = words(read_file("/sys/fs/cgroup/cgroup.controllers").value_or(""));
  if (std::ranges::count(controllers, "dmem") + std::ranges::count(controllers, "misc") == 0) {
    return findings.warning(
        "the driver's own cap needs cgroup v2 with the dmem or misc controller, and /sys/fs/cgroup "
        "has neither",
        kTry);
  }
  findings.ok(fmt::format("the driver's own cap is asked for; to see whether it holds, {}", kTry));
}

void check_compute_modes(Findings& findings, const std::vector<Gpu>& gpus, const Status& status) {
  findings.begin("compute mode");
  bool all_well = !gpus.empty();
  for (const Gpu& gpu : gpus) {
    const bool prohibited = gpu.mode == nvidia::ComputeMode::kProhibited;
    const auto has_our_mps = [&](const GpuStatus& one) {
      return one.uuid == gpu.uuid && one.mps && !one.mps->problem;
    };
    if (!gpu.mode || gpu.mode == nvidia::ComputeMode::kDefault ||
        (!prohibited && std::ranges::any_of(status.gpus, has_our_mps))) {
      continue;
    }
    all_well = false;
    const std::string fix = fmt::format("run 'nvidia-smi -i {} -c DEFAULT' as root", gpu.index.gpu);
    if (prohibited) {
      findings.problem(fmt::format("GPU {} is PROHIBITED, so nothing can run on it", gpu.index),
                       fix);
    } else {
      findings.problem(
          fmt::format("GPU {} is exclusive, so isolated jobs cannot share it", gpu.index), fix);
    }
  }
  if (all_well) findings.ok("every GPU can be shared");
}

}  // namespace

std::vector<GpuStatus> check_machine(Findings& findings) {
  const StateDirectory state = StateDirectory::for_client();
  const bool can_probe = check_paths(findings, state);
  check_permissions(findings);
  const std::vector<Gpu> gpus = check_driver(findings, can_probe);
  const Status status = check_agent(findings, state);
  check_mps(findings, state, status);
  check_compute_modes(findings, gpus, status);
  check_enforcers(findings, state, status);

  std::vector<GpuStatus> identities;
  identities.reserve(gpus.size());
  for (const Gpu& gpu : gpus) {
    identities.push_back(
        {.uuid = gpu.uuid, .index = gpu.index, .minor = gpu.minor, .mig = gpu.instance});
  }
  return identities;
}

}  // namespace gpuslice::cli
