#include "containers/hook.h"

#include "base/files.h"
#include "base/text.h"
#include "client/client.h"
#include "containers/engine_command.h"
#include "containers/mounts.h"
#include "containers/names.h"
#include "entry/container.h"
#include "entry/enclosing.h"

namespace gpuslice::containers {
namespace {

constexpr const char* kContainerLabel = "container_id";

// The engine has chosen the container's GPUs already, so the slice has to be on those. NVIDIA's CDI
// specs list device files. With --gpus, Docker leaves that to a hook, which reads the variable.
std::optional<std::vector<std::string>> gpus_given_to(const OciContainer& container,
                                                      const Client& client) {
  std::vector<std::string> named =
      words(container.environment.get("NVIDIA_VISIBLE_DEVICES").value_or(""), ", ");
  std::erase_if(named, [](const std::string& id) {
    return !parse_integer<int>(id) && !id.starts_with("GPU-") && !id.starts_with("MIG-");
  });
  if (container.gpu_minors.empty() && named.empty()) return std::nullopt;
  const auto is_given = [&](const GpuStatus& gpu) {
    if (!container.gpu_minors.empty())
      return std::ranges::count(container.gpu_minors, gpu.minor) != 0;
    return std::ranges::any_of(named, [&](const std::string& id) {
      return id == fmt::format("{}", gpu.index) || gpu.uuid.text.starts_with(id);
    });
  };
  std::vector<std::string> uuids;
  for (const GpuStatus& gpu : client.status().gpus) {
    if (is_given(gpu)) uuids.push_back(gpu.uuid.text);
  }
  if (uuids.empty()) {
    throw Error(Code::kNotFound, "the agent has none of the GPUs that the container was given",
                "give it all of them, as with --gpus all");
  }
  return uuids;
}

// To Docker's restart policy, a container that `gpuslice stop` has ended looks like one that
// crashed.
void refuse_if_stopped(const OciContainer& container, const std::string& label,
                       const Client& client) {
  if (!container.is_restarting) return;
  const std::vector<SliceStatus> slices = client.status({.ended_too = true}).slices;
  const SliceStatus* last = nullptr;
  for (const SliceStatus& slice : slices) {
    const auto found = slice.labels.find(kContainerLabel);
    if (found == slice.labels.end() || found->second != label) continue;
    if (last == nullptr || slice.started > last->started) last = &slice;
  }
  if (last == nullptr || std::ranges::count(last->warnings, kContainerStopped) == 0) return;
  throw Error(Code::kDenied, fmt::format("{}: {}", container.name, kContainerStopped),
              "start it again with 'docker start'");
}

}  // namespace

void give_slice(const OciContainer& container, Request request, const StateDirectory& state) {
  if (container.slices_asked_for > 1) {
    throw Error(Code::kInvalid,
                fmt::format("the container asks for {} slices, and can have only one",
                            container.slices_asked_for),
                fmt::format("give it one {} device, and put other options in {}", kVendor,
                            kOptionsVariable));
  }
  // A rootless engine's hook is root only in its user namespace.
  const bool is_rootless = in_user_namespace();
  const Client client(state, is_rootless ? StartAgent::kNever : StartAgent::kIfNeeded);
  const std::string label = container.id.substr(0, 12);
  refuse_if_stopped(container, label, client);

  if (request.name.empty()) request.name = container.name.substr(0, kMaxNameLength - 8);
  request.command = summarize_command(container.command);
  request.labels = {{kContainerLabel, label}};
  request.container = {container.leader, container.user.uid, container.user.gid};
  request.demand.visible_gpus = gpus_given_to(container, client);
  request.demand.preferred_mode = kContainersMode;
  try {
    mount_into(container, slice_mounts(client.acquire(request).directory));
  } catch (const Error& error) {
    if (error.code() != Code::kNoCapacity) throw;
    throw Error(error.code(), error.cause(),
                fmt::format("ask for less, or queue with {}=--wait", kOptionsVariable));
  }
}

void tell_engine(const std::string& line) {
  const auto is_pipe = [](const std::string& path) {
    const auto status = status_of(path);
    return status && S_ISFIFO(status->st_mode);
  };
  const std::string runtimes = fmt::format("/proc/{}/fd/2", getppid());
  const bool is_heard = identity_of("/proc/self/fd/2") != identity_of("/dev/null");
  const Fd other(!is_heard && is_pipe(runtimes)
                     ? open(runtimes.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC)
                     : -1);
  std::ignore = write(other ? other.get() : STDERR_FILENO, line.data(), line.size());
}

std::string enroot_fstab() {
  std::string lines;
  if (const auto slice = slice_named_in(Environment::current())) {
    for (const Mount& mount : inherited_slice_mounts(*slice)) lines += fstab_line(mount) + "\n";
  }
  return lines;
}

}  // namespace gpuslice::containers
