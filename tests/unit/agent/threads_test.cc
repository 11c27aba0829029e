// The agent on its real loop, with real threads and its real socket, for ThreadSanitizer to judge.
#include <atomic>
#include <thread>

#include "agent/agent.h"
#include "agent/asio_loop.h"
#include "agent/enforce/mps/pool.h"
#include "agent/enforce/quota.h"
#include "client/client.h"
#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

// Long enough for the loop to make other rounds while a step is under way.
void take_a_while() { std::this_thread::sleep_for(5ms); }

// These share nothing and take no lock, which would hide a race in the agent.
DaemonSteps steps_that_succeed() {
  return {.handle_of = [](const GpuUuid& gpu) { return nvidia::Gpu{.uuid = gpu}; },
          .require_programs = [] {},
          .drain = [](const mps::Daemon&, const std::string&) { return Drain(); },
          .seems_disturbed = [](const ManagedDaemon&) { return false; },
          .bring_up =
              [](ManagedDaemon& managed, bool) {
                take_a_while();
                managed.record.proven = true;
                managed.save();
              },
          .prove = [](ManagedDaemon&) {},
          .check =
              [](ManagedDaemon& managed) {
                take_a_while();
                ++managed.logs_read.control;
              },
          .tear_down =
              [](ManagedDaemon& managed) {
                take_a_while();
                unlink(managed.record_path().c_str());
              }};
}

Enforcers::List make_enforcers(const Node& node) {
  Enforcers::List all;
  all.push_back(std::make_unique<QuotaEnforcer>(node));
  all.push_back(std::make_unique<MpsPool>(node, steps_that_succeed()));
  return all;
}

// Each lease takes over half of a GPU. It returns the GPU's count of jobs, with this one.
int live_as_a_job(const Client& client, const std::string& name, Mode mode,
                  std::map<GpuUuid, std::atomic<int>>& jobs_on) {
  const Slice slice = client.acquire({.key = name,
                                      .name = name,
                                      .demand = {.memory = 9 * kGiB, .mode = mode},
                                      .wait = 5min,
                                      .lease = Lease{.uid = geteuid(), .gid = getegid()}});
  std::atomic<int>& jobs = jobs_on.at(slice.grants.front().gpu);
  const int count = ++jobs;
  client.resize({name, 10 * kGiB});
  client.status();
  client.stop(name);
  --jobs;
  client.release(name);
  return count;
}

TEST(RealLoop, ServesManyClientsAtOnceWithNoRace) {
  // Never destroyed, since a background thread may still be on its way out.
  static AsioLoop& loop = *new AsioLoop;
  const Transcript transcript(loop);
  const TemporaryDirectory directory;
  const StateDirectory state(directory.path());
  FakeGpus gpus(2, loop);
  std::map<GpuUuid, std::atomic<int>> jobs_on;
  for (const FakeGpu& gpu : gpus) jobs_on[gpu.device().uuid] = 0;
  Agent agent({.state = state, .descriptors = 1024}, try_to_lock(state), loop, gpus,
              make_enforcers);
  const std::jthread serving([] { loop.run(); });

  const Client client(state, StartAgent::kNever);
  std::vector<std::jthread> users;
  for (const Mode mode : {Mode::kIsolated, Mode::kOverlap, Mode::kIsolated, Mode::kOverlap}) {
    users.emplace_back([&, mode, user = users.size()] {
      for (int job = 0; job < 10; ++job) {
        const std::string name = fmt::format("{}-{}", user, job);
        const Failure failure =
            failure_of([&] { EXPECT_EQ(live_as_a_job(client, name, mode, jobs_on), 1); });
        if (failure) ADD_FAILURE() << name << ": " << failure->what();
      }
    });
  }
  users.clear();
  loop.post([&] { agent.shut_down(Agent::Exit::kForGood); });
}

}  // namespace
}  // namespace gpuslice::rig
