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
#include "entry/library.h"

namespace gpuslice::containers {
namespace {

constexpr const char* kContainerLabel = "container_id";

// To Docker's restart policy, a container that `gpuslice stop` has ended looks like one that
// crashed. podman gives a hook no sure way to tell its policy's start from a person's.
void refuse_if_stopped(const OciContainer& container, const Request& request,
                       const Client& client) {
  if (!container.is_restarting) return;
  const std::vector<SliceStatus> slices = client.status({.ended_too = true}).slices;
  const SliceStatus* last = nullptr;
  for (const SliceStatus& slice : slices) {
    if (slice.labels == request.labels && (last == nullptr || slice.started > last->started))
      last = &slice;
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
  if (request.name.empty()) request.name = container.name.substr(0, kMaxNameLength - 8);
  request.command = summarize_command(container.command);
  request.labels = {{kContainerLabel, container.id.substr(0, 12)}};
  refuse_if_stopped(container, request, client);
  // The user that it runs as is often the image's choice, and says nothing of who started it. But
  // MPS serves only the slice's own user.
  request.container = {.leader = container.leader};
  if (request.demand.mode == Mode::kOverlap) {
    request.container = {container.leader, container.user.uid, container.user.gid};
  }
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
                fmt::format("ask for less, or queue with {}=--wait=10m", kOptionsVariable));
  }
}

std::string enroot_fstab() {
  const auto slice = slice_named_in(Environment::current());
  if (!slice) return {};
  std::vector<Mount> mounts = slice_mounts(*slice);
  // Pyxis's tasks keep their LD_PRELOAD, and glibc complains of a library that is not there. musl
  // passes over that, but will not start with one that is there and needs glibc.
  const auto is_musl = [](const std::string& name) { return name.starts_with("ld-musl-"); };
  const auto root = variable("ENROOT_ROOTFS");
  if (!root || std::ranges::none_of(list_directory(*root + "/lib"), is_musl)) {
    mounts.push_back({installed_quota_library(), installed_quota_library()});
  }
  std::string lines;
  for (const Mount& mount : mounts) lines += fstab_line(mount, ' ') + "\n";
  return lines;
}

}  // namespace gpuslice::containers
