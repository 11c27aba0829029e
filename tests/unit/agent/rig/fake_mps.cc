#include "rig/fake_mps.h"

#include "agent/enforce/mps/pool.h"

namespace gpuslice::rig {

using Health = FakeDaemon::Health;

DaemonSteps FakeMps::steps() {
  return {.handle_of = [](const GpuUuid& gpu) { return nvidia::Gpu{.uuid = gpu}; },
          .require_programs = [] {},
          .drain = [](const mps::Daemon&, const std::string&) { return Drain(); },
          .seems_disturbed = [](const ManagedDaemon&) { return false; },
          .bring_up = std::bind_front(&FakeMps::bring_up, this),
          .prove = std::bind_front(&FakeMps::prove, this),
          .check = std::bind_front(&FakeMps::check, this),
          .tear_down = std::bind_front(&FakeMps::tear_down, this)};
}

FakeDaemon* FakeMps::on(int gpu) {
  for (auto& [pipe_directory, daemon] : daemons_) {
    if (std::ranges::count(daemon.gpus, gpus_[gpu].device().uuid) > 0) return &daemon;
  }
  return nullptr;
}

FakeDaemon& FakeMps::daemon_of(const ManagedDaemon& managed) {
  const auto found = daemons_.find(managed.daemon.site().pipe_directory);
  if (found == daemons_.end()) throw Error(Code::kMps, "no MPS daemon is running");
  return found->second;
}

void FakeMps::stop(const ManagedDaemon& managed) {
  const auto entry = daemons_.extract(managed.daemon.site().pipe_directory);
  if (!entry) return;
  const FakeDaemon& daemon = entry.mapped();
  for (const GpuUuid& gpu : daemon.gpus) gpus_[gpu].free_all_of(daemon.server);
  if (daemon.health == Health::kWell) stopped_while_well_.insert(daemon.server);
}

void FakeMps::bring_up(ManagedDaemon& managed, bool with_client) {
  ++starts;
  managed.save();
  stop(managed);  // one that was left over, with no record
  loop_.take_time(start_time);
  FakeDaemon daemon{.server = invent_pid()};
  for (const auto& gpu : managed.record.gpus) {
    const FakeGpu& fake = gpus_[gpu.uuid];
    if (cannot_start_on.contains(fake.device().index.gpu) ||
        fake.taken() + kServerMemory > FakeGpu::kCapacity) {
      throw Error(Code::kMps, "the MPS server exits as it starts");
    }
    daemon.gpus.push_back(gpu.uuid);
  }
  for (auto& gpu : managed.record.gpus) {
    gpus_[gpu.uuid].allocate(daemon.server, kServerMemory);
    gpu.server_nvml_pid = daemon.server;
  }
  daemons_[managed.daemon.site().pipe_directory] = daemon;
  if (with_client) prove(managed);
  managed.record.server = daemon.server;
  managed.record.proven = true;
  managed.save();
}

void FakeMps::prove(ManagedDaemon& managed) {
  const Health health = daemon_of(managed).health;
  if (health == Health::kUnreachable) return check(managed);
  ++test_clients;
  if (health != Health::kWell) throw Error(Code::kMps, "a test client was turned away too");
}

void FakeMps::check(ManagedDaemon& managed) {
  loop_.take_time(check_time);
  managed.unasked.clear();
  switch (daemon_of(managed).health) {
    case Health::kServerDead:
      throw Error(Code::kMps, "the MPS server has died");
    case Health::kHung:
      loop_.take_time(6s);
      throw Error(Code::kTimeout, "the MPS daemon does not reply");
    case Health::kUnreachable:
      managed.unreachable = true;
      managed.unasked = "somebody has told it to quit";
      break;
    case Health::kWell:
    case Health::kTurnsClientsAway:
      break;
  }
}

void FakeMps::tear_down(ManagedDaemon& managed) {
  if (cannot_stop) throw Error(Code::kGpuFault, "the MPS server is still there after SIGKILL");
  stop(managed);
  unlink(managed.record_path().c_str());
}

}  // namespace gpuslice::rig
