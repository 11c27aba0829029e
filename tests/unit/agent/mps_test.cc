// What the pool does about each kind of fault. That real daemons' faults are recognised as these
// kinds is for tests/agent/test_mps_health.py to show.
#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

using Health = FakeDaemon::Health;

const Demand kQuarter{.share = Fraction{1, 4}, .mode = Mode::kOverlap};

bool is_replaced(Machine& machine, const Job& job, Milliseconds limit) {
  const auto has_another = [&] {
    const pid_t server = machine.mps.server_on(job.gpu());
    return server != 0 && server != job.mps_server();
  };
  return machine.wait_until(has_another, limit);
}

TEST(MpsStart, ThatFailsGivesNoJobToTheDaemonAndSaysWhy) {
  Machine machine({.settings = "mode: overlap"});
  machine.mps.cannot_start_on = {0};
  EXPECT_HAS(machine.refusal_of(overlap(4)), "exits as it starts");
  const GpuStatus gpu = machine.status().gpus[0];
  EXPECT_HAS(gpu.mps.value_or(MpsStatus()).problem.value_or(""), "exits as it starts");
  EXPECT_EQ(gpu.memory_granted, 0);

  const Slice& fallback = machine.run({.memory = 4 * kGiB}).slice();
  EXPECT_EQ(fallback.mode, Mode::kIsolated);
  EXPECT_HAS(fallback.mode_reason, "exits as it starts");
}

TEST(MpsStart, ThatFailsSendsTheJobToAGpuWhereItWorks) {
  Machine machine({.gpus = 2});
  machine.mps.cannot_start_on = {0};
  EXPECT_EQ(machine.run(overlap(4)).gpu(), 1);
}

TEST(MpsStart, ThatHangsIsWaitedOutOnceAndNotOnEveryGpuInTurn) {
  Machine machine({.gpus = 4});
  machine.mps.cannot_start_on = {0, 1, 2, 3};
  machine.mps.start_time = kColdStart + 2s;
  EXPECT_HAS(machine.refusal_of(overlap(4)), "exits as it starts");
  EXPECT_EQ(machine.mps.starts, 1);
}

struct Fault {
  const char* name;
  Health health;
  const char* symptom;
};

class MpsFault : public testing::TestWithParam<Fault> {
 protected:
  // A daemon that only turns clients away passes its checks, so there a job has to report it.
  void strike(Job& job) {
    machine_.mps.on(job.gpu())->health = GetParam().health;
    if (GetParam().health != Health::kTurnsClientsAway) return;
    job.cuda()->report_mps_failure(kMpsConnectionFailed);
  }

  Job& run_on(int gpu) {
    Job& job = machine_.run(on_gpu(gpu, overlap(4)));
    job.start_cuda();
    return job;
  }

  Machine machine_{{.gpus = 2}};
};

INSTANTIATE_TEST_SUITE_P(, MpsFault,
                         testing::Values(Fault{"DeadServer", Health::kServerDead, "has died"},
                                         Fault{"Hang", Health::kHung, "does not reply"},
                                         Fault{"Refusals", Health::kTurnsClientsAway, "turned"}),
                         [](const auto& test) { return test.param.name; });

TEST_P(MpsFault, NamesItsJobsSparesOtherGpusAndIsRecoveredFrom) {
  Job& hit = run_on(0);
  const Job& spared = run_on(1);
  strike(hit);
  ASSERT_TRUE(is_replaced(machine_, hit, 10s));
  EXPECT_HAS(warnings_of(machine_, hit), GetParam().symptom);
  EXPECT_EQ(machine_.transcript.count("affected jobs: " + hit.name()), 1);
  EXPECT_TRUE(starts(machine_, machine_.submit(on_gpu(0, overlap(4)), {.wait = 1s})));
  EXPECT_TRUE(machine_.status().gpus[0].healthy);
  EXPECT_EQ(machine_.mps.server_on(1), spared.mps_server());
  EXPECT_EQ(warnings_of(machine_, spared), "");
}

TEST_P(MpsFault, ThatADyingJobLeavesIsFoundBeforeTheNextJobStarts) {
  Job& dying = run_on(0);
  machine_.wait(1s);
  strike(dying);
  dying.end();
  const Job& next = machine_.run(on_gpu(0, overlap(4)), {.wait = kForever});
  EXPECT_NE(next.mps_server(), dying.mps_server());
  EXPECT_EQ(machine_.mps.on(0)->health, Health::kWell);
}

TEST(MpsRecovery, FindsWhatHappenedWhileNoAgentRanBeforeAnyNewJobStarts) {
  Machine machine;
  const Job& hit = machine.run(overlap(4));
  machine.end_agent(Ending::kCrash);
  machine.mps.on(0)->health = Health::kServerDead;
  machine.start_agent();
  EXPECT_NE(machine.run(overlap(4), {.wait = kForever}).mps_server(), hit.mps_server());
  EXPECT_HAS(warnings_of(machine, hit), "has died");
}

TEST(MpsRecovery, FromACrashLoopPausesBetweenAttemptsAndLeavesTheGpuUnhealthyMeanwhile) {
  Machine machine;
  machine.run(overlap(4));
  machine.mps.cannot_start_on = {0};
  machine.mps.on(0)->health = Health::kServerDead;
  machine.wait(10min);
  EXPECT_GT(machine.mps.starts, 15);
  EXPECT_LT(machine.mps.starts, 25);
  EXPECT_HAS(machine.refusal_of(isolated(1)), "GPU 0 is unhealthy: MPS is not working");

  machine.mps.cannot_start_on.clear();
  machine.wait(32s);
  EXPECT_TRUE(machine.status().gpus[0].healthy);
}

TEST(MpsRecovery, PutsNoTestClientOnAFullGpu) {
  Machine machine;
  const Job& job = machine.run(kQuarter);
  for (int more = 0; more < 3; ++more) machine.run(kQuarter);
  EXPECT_EQ(machine.mps.test_clients, 1);  // while the GPU was empty
  machine.mps.on(0)->health = Health::kServerDead;
  ASSERT_TRUE(is_replaced(machine, job, 10s));
  EXPECT_EQ(machine.mps.test_clients, 1);
}

TEST(MpsRecovery, KeepsTryingToStopADaemonThatWillNotGo) {
  Machine machine;
  const Job& job = machine.run(overlap(4));
  machine.mps.cannot_stop = true;
  machine.mps.on(0)->health = Health::kHung;
  machine.wait(1min);
  EXPECT_HAS(machine.refusal_of(isolated(1)), "still there after SIGKILL");
  machine.mps.cannot_stop = false;
  EXPECT_TRUE(is_replaced(machine, job, 10s));
}

TEST(MpsReports, OfOneJobDoNotRestartADaemonThatServesATestClient) {
  Machine machine;
  Job& job = machine.run(overlap(4));
  job.start_cuda();
  job.cuda()->report_mps_failure(kMpsConnectionFailed);
  EXPECT_FALSE(is_replaced(machine, job, 1min));
  EXPECT_EQ(machine.mps.test_clients, 2);
}

TEST(MpsReports, OnAFullGpuCountOnlyIfASecondJobBearsThemOut) {
  Machine machine;
  for (int count = 0; count < 4; ++count) machine.run(kQuarter).start_cuda();
  machine.mps.on(0)->health = Health::kTurnsClientsAway;
  machine.jobs.front().cuda()->report_mps_failure(kMpsConnectionFailed);
  EXPECT_FALSE(is_replaced(machine, machine.jobs.front(), 1min));
  machine.jobs.back().cuda()->report_mps_failure(kMpsConnectionFailed);
  EXPECT_TRUE(is_replaced(machine, machine.jobs.front(), 2s));
}

TEST(MpsDaemon, ThatIsUnreachableKeepsItsJobsGetsNoMoreAndIsReplacedAfterThem) {
  Machine machine;
  Job& job = machine.run(overlap(4));
  job.fill();
  machine.mps.on(0)->health = Health::kUnreachable;
  EXPECT_FALSE(is_replaced(machine, job, 1min));
  const Job& next = machine.enqueue(overlap(4));
  job.end();
  ASSERT_TRUE(starts(machine, next, 1s));
  EXPECT_NE(next.mps_server(), job.mps_server());
}

TEST(MpsDaemon, IsTheOnlyOneOnItsGpus) {
  Machine machine({.gpus = 2});
  machine.run(on_gpu(1, overlap(4))).end();
  Demand on_both = overlap(4);
  on_both.gpu_count = 2;
  EXPECT_EQ(machine.run(on_both).mps_server(), machine.run(on_both).mps_server());
  EXPECT_EQ(machine.mps.count(), 1);
  EXPECT_HAS(machine.refusal_of(overlap(4)), "different set of GPUs");
}

// The first needs both GPUs clear at once, and each of the others would fill one as it fell clear.
TEST(MpsDaemon, IsNotStartedInTheWayOfAnEarlierRequest) {
  Machine machine({.gpus = 2});
  machine.mps.start_time = 2s;
  for (const int gpu : {0, 1}) {
    Job& job = machine.submit(on_gpu(gpu, overlap(1)));
    machine.wait(500ms);
    job.end();
  }
  const Job& first =
      machine.submit({.memory = kGiB, .gpu_count = 2, .mode = Mode::kOverlap}, {.wait = kForever});
  for (const int gpu : {0, 1}) machine.submit(on_gpu(gpu, overlap(1)), {.wait = kForever});
  EXPECT_TRUE(starts(machine, first, 5s));
}

TEST(MpsDaemon, IsStoppedWhenItHasIdledForItsTimeout) {
  Machine machine({.settings = "mps: {idleTimeout: 5m}"});
  machine.run(overlap(4)).end();
  machine.wait(5min - 2s);
  EXPECT_EQ(machine.mps.count(), 1);
  machine.wait(4s);
  EXPECT_EQ(machine.mps.count(), 0);
}

TEST(MpsDaemon, ThatIsKeptUpMakesWayOnlyForAWholeGpuJob) {
  Machine machine({.settings = "mps: {idleTimeout: 0, keepUp: true}"});
  const pid_t server = machine.mps.server_on(0);
  ASSERT_NE(server, 0);
  machine.run(isolated(1)).end();
  EXPECT_EQ(machine.mps.server_on(0), server);

  Job& whole = machine.run({});
  EXPECT_EQ(machine.mps.count(), 0);
  whole.end();
  machine.wait(1s);
  EXPECT_EQ(machine.mps.count(), 1);

  machine.configure("mps: {idleTimeout: 0}");
  machine.wait(2s);
  EXPECT_EQ(machine.mps.count(), 0);
}

// The job's user needs a daemon of their own, so the GPU that it is given loses its kept one.
TEST(MpsDaemon, ThatIsKeptUpElsewhereDoesNotLureARequestFromGpuToGpu) {
  Machine machine({.gpus = 2, .settings = "mps: {keepUp: true}"});
  const int before = machine.mps.starts;
  EXPECT_TRUE(starts(machine, machine.submit(overlap(4), {.uid = geteuid() + 1}), 1s));
  EXPECT_EQ(machine.mps.starts - before, 1);
}

// One daemon or the other is always starting, so the configuration stays unapplied meanwhile.
TEST(MpsDaemon, ThatANewConfigurationKeepsUpDoesNotOustOneThatARequestWaitsFor) {
  Machine machine({.gpus = 2});
  Job& whole = machine.run(on_gpu(1, {}));
  machine.mps.start_time = 2s;
  machine.configure("mps: {keepUp: true}");
  machine.restart_agent(Ending::kCrash);
  machine.wait(1s);
  whole.end();
  machine.wait(100ms);
  const Job& first = machine.submit(on_gpu(0, overlap(4)), {.uid = geteuid() + 1});
  const Job& second = machine.submit(on_gpu(1, overlap(4)), {.uid = geteuid() + 2});
  EXPECT_TRUE(starts(machine, first, 5s));
  EXPECT_TRUE(starts(machine, second, 5s));
}

TEST(MpsDaemon, ThatIsIdleGoesWithItsAgent) {
  Machine machine;
  machine.run(overlap(4)).end();
  machine.end_agent(Ending::kClean);
  EXPECT_EQ(machine.mps.count(), 0);
}

}  // namespace
}  // namespace gpuslice::rig
