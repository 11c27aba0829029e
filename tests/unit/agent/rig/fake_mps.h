// MPS daemons as the pool's steps find them. Like real ones, they outlast an agent.
#pragma once

#include <set>

#include "rig/fake_gpus.h"
#include "rig/virtual_loop.h"

namespace gpuslice {
struct DaemonSteps;
struct ManagedDaemon;
}  // namespace gpuslice

namespace gpuslice::rig {

struct FakeDaemon {
  enum class Health {
    kWell,
    kServerDead,
    kHung,              // A check waits in vain for its answer.
    kTurnsClientsAway,  // It passes a check, and only a real client can tell.
    kUnreachable,       // It serves the clients that it has, and no others.
  };

  std::vector<GpuUuid> gpus;
  pid_t server = 0;
  Health health = Health::kWell;
};

class FakeMps {
 public:
  static constexpr Bytes kServerMemory = 48 * kMiB;

  FakeMps(VirtualLoop& loop, FakeGpus& gpus) : loop_(loop), gpus_(gpus) {}

  DaemonSteps steps();

  FakeDaemon* on(int gpu);  // null if it has none
  pid_t server_on(int gpu) { return on(gpu) != nullptr ? on(gpu)->server : 0; }
  std::size_t count() const { return daemons_.size(); }
  bool was_stopped_while_well(pid_t server) const { return stopped_while_well_.contains(server); }

  std::set<int> cannot_start_on;  // GPUs' indices
  Milliseconds start_time = 200ms;
  Milliseconds check_time = 5ms;
  bool cannot_stop = false;
  int starts = 0;        // failed ones too
  int test_clients = 0;  // Each has taken memory on the GPU.

 private:
  void bring_up(ManagedDaemon& managed, bool with_client);
  void prove(ManagedDaemon& managed);
  void check(ManagedDaemon& managed);
  void tear_down(ManagedDaemon& managed);
  FakeDaemon& daemon_of(const ManagedDaemon& managed);
  void stop(const ManagedDaemon& managed);

  VirtualLoop& loop_;
  FakeGpus& gpus_;
  std::map<std::string, FakeDaemon> daemons_;  // by pipe directory
  std::set<pid_t> stopped_while_well_;
};

}  // namespace gpuslice::rig
