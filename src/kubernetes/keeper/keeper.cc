#include "kubernetes/keeper/keeper.h"

#include <sys/stat.h>

#include <array>
#include <thread>

#include "base/files.h"
#include "base/log.h"
#include "base/socket.h"
#include "mps/keeper.h"
#include "nvidia/nvml.h"
#include "protocol/json.h"

namespace gpuslice::kubernetes {
namespace {

// The agent allows itself 20 s to end.
constexpr Milliseconds kTimeForOthersToEnd = 25s;

void serve(const Fd& listener, const Fd& termination) {
  std::array<pollfd, 2> watched{{{termination.get(), POLLIN, 0}, {listener.get(), POLLIN, 0}}};
  while (poll(watched.data(), watched.size(), -1) < 0 || watched[0].revents == 0) {
    Fd connection = accept_from(listener.get());
    if (!connection) continue;
    // One GPU's daemon may hang as it starts, and must not hold up the others.
    std::thread([caller = std::move(connection)] {
      try {
        mps::serve_as_keeper(caller);
      } catch (const Error& error) {
        log("{}", error.what());
      }
    }).detach();
  }
}

// An agent does this for each daemon that it stops, but leaves running those that have jobs.
void restore_compute_modes(const StateDirectory& state) {
  for (const std::string& name : list_directory(state.daemon_records())) {
    try {
      const auto record = protocol::decode<protocol::DaemonRecord>(
          read_file(state.daemon_records() + "/" + name).value_or(""));
      if (record.boot != boot_id() || !record.exclusive) continue;
      for (const nvidia::Gpu& gpu : nvidia::discover_gpus()) {
        const auto found =
            std::ranges::find(record.gpus, gpu.uuid, &protocol::DaemonRecord::Gpu::uuid);
        const auto mode = found != record.gpus.end() ? found->compute_mode_found : std::nullopt;
        if (mode) nvidia::set_compute_mode(gpu, nvidia::ComputeMode(*mode));
      }
    } catch (const Error& error) {
      log("cannot restore the compute mode recorded in {}: {}", name, error.what());
    }
  }
}

// kubelet does not prepare a claim again, so one counts even while its containers are not running.
bool has_running_jobs(const Node& node) {
  const StateDirectory& state = node.state;
  const auto is_in_use = [&](const std::string& id) {
    return is_mounted(state.slices(true) + "/" + id);
  };
  return !list_directory(state.slices(false)).empty() || !list_directory(node.claims()).empty() ||
         std::ranges::any_of(list_directory(state.slices(true)), is_in_use);
}

// By name, so that a directory that was shared with something else loses only what is ours.
void remove_files(const Node& node) {
  const StateDirectory& state = node.state;
  for (const std::string& path :
       {state.socket(), state.history(), state.queue(), state.vacancies(), state.job_logs(),
        state.path() + StateDirectory::kAccountsFile, state.path() + StateDirectory::kDrainsFile,
        state.slice_records(), state.daemon_records(), state.daemons(), state.turns(),
        state.slices(true), state.slices(false), state.user_containers(), node.bookings(),
        node.claims(), node.gpu_spec()}) {
    remove_tree(path);
  }
  node.files().remove();
  // The chart has the agent keep these here. gpuslice also leaves a node for an upgrade of the
  // driver, and a GPU that an administrator has drained must not come back by that.
  remove_tree(node.directory + StateDirectory::kAccountsFile);
  if (const std::string drains = node.directory + StateDirectory::kDrainsFile;
      read_file(drains) == "") {
    remove_tree(drains);
  }
}

}  // namespace

void run_keeper(const Node& node, const std::optional<std::string>& own_shm) {
  const Fd termination = watch_for_termination();
  node.state.claim();
  make_directory(node.directory, 0755);
  if (own_shm && chmod(own_shm->c_str(), 01777) != 0) throw_errno("set the mode of", *own_shm);
  const std::string socket = node.state.path() + "/keeper.sock";
  log("starting MPS daemons for {}={}", mps::kKeeperVariable, socket);
  serve(listen_at(socket, 0600), termination);
  remove_tree(socket);

  const Deadline deadline(kTimeForOthersToEnd);
  const Fd agents_place = lock_directory(node.state.path(), deadline);
  const Fd plugins_place = agents_place ? lock_directory(node.directory, deadline) : Fd();
  if (!plugins_place) return log("gpuslice is staying, so the node is left as it is");
  restore_compute_modes(node.state);
  if (has_running_jobs(node)) {
    return log("jobs are still running, so their slices are kept for the next agent");
  }
  remove_files(node);
  if (own_shm) {
    for (const std::string& name : list_directory(*own_shm)) remove_tree(*own_shm + "/" + name);
  }
  log("the node is restored");
}

}  // namespace gpuslice::kubernetes
