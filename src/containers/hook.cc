#include "containers/hook.h"

#include "base/files.h"
#include "base/text.h"
#include "client/client.h"
#include "containers/engine_command.h"
#include "containers/gpus.h"
#include "containers/mounts.h"
#include "containers/names.h"
#include "entry/container.h"
#include "entry/enclosing.h"

namespace gpuslice::containers {
namespace {

constexpr const char* kContainerLabel = "container_id";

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
  // NVIDIA's CDI specs list device files. With --gpus, Docker leaves that to a hook of NVIDIA's,
  // which reads the variable.
  request.demand.visible_gpus = given_gpus(container.environment.get(kNvidiasVariable).value_or(""),
                                           container.gpu_minors, container.device_nodes, client);
  request.demand.preferred_mode = kContainersMode;
  try {
    // The spec has the library's too, but the container's own mounts can hide those: --tmpfs /run.
    mount_into(container, slice_mounts(client.acquire(request).directory));
  } catch (const Error& error) {
    if (error.code() != Code::kNoCapacity) throw;
    throw Error(error.code(), error.cause(),
                fmt::format("ask for less, or queue with {}=--wait", kOptionsVariable));
  }
}

std::string enroot_fstab() {
  std::string lines;
  if (const auto slice = slice_named_in(Environment::current())) {
    for (const Mount& mount : inherited_slice_mounts(*slice))
      lines += fstab_line(mount, ' ') + "\n";
  }
  return lines;
}

}  // namespace gpuslice::containers
