// Suspending, waking on demand and priorities. The GPUs have 16 GiB.
#include "agent/observe/host_memory.h"
#include "protocol/json.h"
#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

Demand suspendable(int gibibytes, Priority priority = Priority::kNormal) {
  return {.memory = gibibytes * kGiB, .priority = priority, .suspendable = true};
}
Demand on_demand(int gibibytes, Milliseconds idle = 5s) {
  return {.memory = gibibytes * kGiB, .suspend_idle = idle};
}
Demand at_priority(Priority priority, int gibibytes) {
  return {.memory = gibibytes * kGiB, .mode = Mode::kIsolated, .priority = priority};
}

class Suspending : public testing::Test {
 protected:
  Job& run_full(const Demand& demand, const JobOptions& options = {}) {
    Job& job = machine.run(demand, options);
    job.fill();
    return job;
  }
  std::string refusal_of(const FakeCallerPtr& caller) {
    return refusal_in(machine.answer_to(caller));
  }
  std::string state_of(const Job& job) {
    return std::string(name_of(machine.status_of(job).state));
  }
  bool comes_back(const Job& job, Milliseconds limit = 2s) {
    return machine.wait_until([&] { return job.cuda()->is_running(); }, limit);
  }

  Machine machine{{.settings = "limits: {everyUser: {highPriority: true}}"}};
};

TEST_F(Suspending, FreesMemoryAndComputeAndResumingIsARequestLikeAnyOther) {
  Demand demand = suspendable(12);
  demand.compute = kWholeGpu;
  Job& job = run_full(demand);
  ASSERT_EQ(refusal_of(job.suspend()), "");
  const SliceStatus status = machine.status_of(job);
  EXPECT_EQ(status.state, SliceState::kSuspended);
  EXPECT_EQ(status.memory_on_host, 12 * kGiB);
  EXPECT_EQ(status.gpus[0].memory_used, 0);
  EXPECT_EQ(status.waiting_for, "'gpuslice resume'");
  EXPECT_EQ(machine.status().gpus[0].memory_granted, 0);

  Job& other = run_full({});
  EXPECT_HAS(refusal_of(job.resume()), "is taken whole");
  EXPECT_HAS(refusal_of(job.resume(3s)), "gave up after 3s");
  const FakeCallerPtr resume = job.resume(kForever);
  machine.wait(1min);
  EXPECT_HAS(machine.status_of(job).waiting_for.value_or(""), "is taken whole");
  other.end(/*drain=*/1s);  // The rig checks that nothing is restored into that.
  EXPECT_EQ(refusal_of(resume), "");
  EXPECT_EQ(state_of(job), "running");
  EXPECT_EQ(machine.status_of(job).suspensions, 1);
}

TEST_F(Suspending, AResumeThatIsGivenUpLeavesTheJobSuspended) {
  Job& job = run_full(on_demand(12));
  ASSERT_EQ(refusal_of(job.suspend()), "");
  Job& other = run_full(isolated(12));
  const FakeCallerPtr resume = job.resume(kForever);
  machine.wait(1s);
  resume->hang_up(machine.loop);
  other.end();
  job.cuda()->call();
  machine.wait(1min);
  EXPECT_EQ(state_of(job), "suspended");
  EXPECT_EQ(machine.status().queued, 0);
}

TEST_F(Suspending, AWholeGpuComesBackThoughLessOfItIsUsable) {
  Job& job = machine.run({.suspendable = true});
  job.allocate(4 * kGiB);
  ASSERT_EQ(refusal_of(job.suspend()), "");
  machine.gpus[0].allocate(invent_pid(), kGiB);
  machine.wait(10s);
  EXPECT_EQ(refusal_of(job.resume()), "");
  EXPECT_LE(machine.status_of(job).gpus[0].memory_limit, 15 * kGiB + 16 * kMiB);
}

TEST_F(Suspending, AJobThatCannotGoIsToldWhyAndRunsOn) {
  EXPECT_HAS(refusal_of(machine.run(isolated(1)).suspend()), "did not opt in");
  EXPECT_HAS(refusal_of(machine.run(isolated(1), {.is_lease = true}).suspend()), "a scheduler's");
  EXPECT_HAS(machine.refusal_of(suspendable(1), {.is_lease = true}), "a scheduler's");

  Job& job = run_full(suspendable(8));
  const auto expect_refusal = [&](const char* reason) {
    EXPECT_HAS(refusal_of(job.suspend()), reason);
    job.cuda()->is_stopped = false;
    machine.wait(1s);
    EXPECT_TRUE(job.cuda()->is_running()) << reason;
    EXPECT_EQ(state_of(job), "running") << reason;
    EXPECT_EQ(job.cuda()->trips, 0) << reason;
  };
  machine.host_memory = 8 * kGiB;
  expect_refusal("needs 8 GiB of host memory");
  machine.host_memory = 9 * kGiB;
  job.cuda()->checkpoint_error = 801;
  expect_refusal("CUDA error 801");
  job.cuda()->is_stopped = true;
  expect_refusal("has not answered");
  job.cuda()->hinder(ledger::Hindrance::kManagedMemory);
  expect_refusal("managed memory");
}

TEST_F(Suspending, TwoCheckpointsDoNotCountOnTheSameHostMemory) {
  Job& first = run_full(suspendable(8));
  Job& second = run_full(suspendable(8));
  machine.host_memory = 10 * kGiB;
  first.cuda()->move_time = 5s;
  const FakeCallerPtr going = first.suspend();
  machine.wait(1s);
  const FakeCallerPtr following = second.suspend();
  EXPECT_EQ(refusal_of(going), "");
  machine.host_memory = 2 * kGiB;
  EXPECT_HAS(refusal_of(following), "the host has 2 GiB free");
}

TEST_F(Suspending, AnIdleJobGoesOnlyWhenItsRoomIsNeededAndItsNextCallBringsItBack) {
  Job& older = run_full(on_demand(8));
  machine.wait(1s);
  Job& newer = run_full(on_demand(8));
  machine.wait(3s);
  EXPECT_HAS(machine.refusal_of(isolated(8)), "no room");
  machine.wait(5min);
  EXPECT_EQ(state_of(older), "running");
  EXPECT_NEAR(machine.status_of(older).idle_seconds.value_or(0), 304, 1);

  run_full(isolated(8));
  EXPECT_EQ(machine.status_of(older).waiting_for, "its next CUDA call");
  EXPECT_EQ(state_of(newer), "running");
  const Moment called_at = machine.loop.now();
  EXPECT_FALSE(older.cuda()->call());
  ASSERT_TRUE(comes_back(older));
  EXPECT_LT(machine.loop.since(called_at),
            older.cuda()->move_time + newer.cuda()->move_time + 20ms);
  EXPECT_EQ(state_of(newer), "suspended");
}

TEST_F(Suspending, AJobThatHasYetToStartCudaWaitsThereForItsRoom) {
  Job& notebook = machine.run(on_demand(12));
  machine.wait(6s);
  Job& other = run_full(isolated(12));
  EXPECT_FALSE(notebook.fill());
  EXPECT_FALSE(comes_back(notebook, 1min));
  other.end();
  EXPECT_TRUE(comes_back(notebook));
}

TEST_F(Suspending, AJobThatGoesBackToWorkAsItIsChosenIsSpared) {
  Job& job = run_full(on_demand(12));
  machine.wait(6s);
  const Job& other = machine.submit(isolated(12));
  ASSERT_TRUE(machine.wait_until([&] { return !job.cuda()->is_running(); }));
  job.cuda()->call();
  EXPECT_FALSE(starts(machine, other));
  EXPECT_EQ(job.cuda()->trips, 0);
  EXPECT_TRUE(comes_back(job));
}

TEST_F(Suspending, BusyJobsTakeLongTurnsAndNoneStarves) {
  std::vector<Job*> jobs;
  for (int i = 0; i < 3; ++i) {
    jobs.push_back(&run_full(on_demand(10)));
    jobs.back()->cuda()->move_time = 3s;
    machine.wait(6s);
  }
  for (Job* job : jobs) job->cuda()->is_busy = true;
  std::vector<int> seconds(jobs.size());
  for (int second = 0; second < 650; ++second) {
    machine.wait(1s);
    for (std::size_t i = 0; i < jobs.size(); ++i)
      seconds[i] += jobs[i]->cuda()->is_running() ? 1 : 0;
  }
  for (const int own : seconds) EXPECT_GT(own, 650 / 4);
}

TEST_F(Suspending, JobsThatAreSoonIdleSpendNoMoreTimeMovingThanAtRest) {
  Job& first = run_full(on_demand(10, 100ms));
  machine.wait(1s);
  Job& second = run_full(on_demand(10, 100ms));
  first.cuda()->move_time = second.cuda()->move_time = 2s;
  for (int step = 0; step < 400; ++step) {
    (step % 2 == 0 ? first : second).cuda()->call();
    machine.wait(500ms);
  }
  const Milliseconds moving = (first.cuda()->trips + second.cuda()->trips) * 4s;
  EXPECT_LT(moving, 105s);
  EXPECT_GT(moving, 50s);
}

TEST_F(Suspending, AHigherPriorityHasTheFewestSuspendedAndTheyComeBackByThemselves) {
  Job& small = run_full(suspendable(3, Priority::kLow));
  Job& large = run_full(suspendable(9, Priority::kLow));
  run_full(isolated(4));
  EXPECT_HAS(machine.refusal_of(at_priority(Priority::kHigh, 13)), "no room");
  EXPECT_HAS(machine.refusal_of(at_priority(Priority::kLow, 3)), "no room");
  EXPECT_EQ(small.cuda()->trips + large.cuda()->trips, 0);

  Job& urgent = run_full(at_priority(Priority::kHigh, 8));
  EXPECT_EQ(state_of(small), "running");
  EXPECT_EQ(state_of(large), "suspended");
  // The next one comes while the room is being got ready for the job that waits, and still has it.
  urgent.end(/*drain=*/500ms);
  machine.wait(100ms);
  Job& next = run_full(at_priority(Priority::kHigh, 8));
  EXPECT_EQ(large.cuda()->trips, 1);
  next.end();
  EXPECT_TRUE(comes_back(large));
}

TEST_F(Suspending, AHigherPriorityGoesFirstInTheQueueAndTakesOverTheRoomThatIsKept) {
  Job& first = machine.run(isolated(8));
  Job& second = machine.run(isolated(8));
  const Job& low = machine.enqueue(at_priority(Priority::kLow, 16));
  first.end();
  machine.wait(1s);
  Job& normal = machine.run(isolated(8));  // What is kept for a lower priority is not kept from it.
  const Job& small = machine.enqueue(isolated(4));
  Job& high = machine.enqueue(at_priority(Priority::kHigh, 12));
  normal.end();
  EXPECT_TRUE(starts(machine, small));  // It fits beside the high one.
  const Job& later = machine.enqueue(isolated(4));
  second.end();
  EXPECT_TRUE(starts(machine, high));
  EXPECT_TRUE(later.is_asking() && low.is_asking());
}

TEST_F(Suspending, OnlyThoseWhomTheConfigurationNamesMayUseAHighPriority) {
  machine.configure("limits: {users: {'1001': {highPriority: true}}}");
  Job& victim = run_full(suspendable(16, Priority::kLow));
  machine.wait(5s);
  const Demand high = at_priority(Priority::kHigh, 1);
  EXPECT_HAS(machine.refusal_of(high, {.wait = kForever, .uid = 1002}),
             "may not use priority high");
  EXPECT_EQ(victim.cuda()->trips, 0);
  EXPECT_EQ(machine.refusal_of(high, {.uid = 1001}), "");
  EXPECT_EQ(machine.refusal_of(high, {.uid = 1002, .is_lease = true}), "");
}

TEST_F(Suspending, NobodyIsSuspendedForARequestThatItsUsersLimitRefuses) {
  machine.configure("limits: {users: {'1001': {memory: 1G}}}");
  Job& victim = run_full(suspendable(16, Priority::kLow));
  machine.wait(5s);
  EXPECT_NE(machine.refusal_of(isolated(2), {.uid = 1001}), "");
  EXPECT_EQ(victim.cuda()->trips, 0);
}

TEST_F(Suspending, RoomThatIsKeptForARequestWhichCannotFitLetsSleepersChangePlaces) {
  Job& notebook = machine.run(isolated(1));
  Job& first = run_full(on_demand(12));
  const Job& whole = machine.enqueue({});
  machine.wait(6s);
  Job& second = run_full(on_demand(12));
  machine.wait(6s);
  first.cuda()->call();
  EXPECT_TRUE(comes_back(first));
  notebook.end();
  EXPECT_TRUE(starts(machine, whole));
  EXPECT_TRUE(first.cuda()->is_away() && second.cuda()->is_away());
}

TEST_F(Suspending, SmallSleepersDoNotStarveALargeOne) {
  Job& large = run_full(on_demand(16, 1s));
  std::vector<Job*> small;
  for (int i = 0; i < 4; ++i) {
    machine.wait(7s);
    small.push_back(&run_full(on_demand(8, 1s)));
  }
  for (Job* job : small) {
    job->cuda()->is_busy = true;
    machine.wait(13s);
  }
  large.cuda()->call();
  EXPECT_TRUE(comes_back(large, 3min));
}

TEST_F(Suspending, AWholeGpuIsNotTakenBackWhileItLacksWhatTheJobHolds) {
  Job& job = machine.run({.suspendable = true});
  job.allocate(14 * kGiB);
  ASSERT_EQ(refusal_of(job.suspend()), "");
  machine.gpus[0].allocate(invent_pid(), 3 * kGiB);
  machine.wait(10s);
  EXPECT_HAS(refusal_of(job.resume()), "no room");
  EXPECT_EQ(machine.status_of(job).gpus[0].memory_limit, 16 * kGiB);
}

TEST_F(Suspending, WhyAnIdleJobCannotGoIsShownAndToldToWhoeverIsRefused) {
  Job& job = run_full(on_demand(12));
  machine.host_memory = kGiB;
  machine.wait(6s);
  EXPECT_HAS(machine.refusal_of(isolated(12)), "the host has 1 GiB free");
  EXPECT_HAS(warnings_of(machine, job), "the host has 1 GiB free");
  job.cuda()->hinder(ledger::Hindrance::kIpc);
  EXPECT_HAS(machine.refusal_of(isolated(12)), "CUDA IPC");
  EXPECT_HAS(warnings_of(machine, job), "CUDA IPC");
}

TEST_F(Suspending, AnUrgentSleeperSoonStopsLeavingForALowerJobThatGainsNothing) {
  run_full(suspendable(12, Priority::kLow));
  Demand demand = on_demand(12, 200ms);
  demand.priority = Priority::kHigh;
  Job& server = run_full(demand);
  server.cuda()->move_time = 300ms;
  for (int request = 0; request < 100; ++request) {
    server.cuda()->call();
    machine.wait(900ms);
  }
  EXPECT_LE(server.cuda()->trips, 2);
  machine.wait(1min);
  EXPECT_TRUE(server.cuda()->is_away());
}

TEST_F(Suspending, OneRequestsVictimsLeaveTogetherOrNotAtAll) {
  Job& first = run_full(suspendable(7, Priority::kLow));
  Job& second = run_full(suspendable(7, Priority::kLow));
  second.cuda()->is_stopped = true;
  EXPECT_HAS(machine.refusal_of(isolated(14)), "has not answered");
  second.cuda()->is_stopped = false;
  machine.wait(1min);
  machine.host_memory = 10 * kGiB;
  EXPECT_HAS(machine.refusal_of(isolated(14)), "needs 14 GiB of host memory");
  EXPECT_EQ(first.cuda()->trips + second.cuda()->trips, 0);
  EXPECT_TRUE(comes_back(first) && comes_back(second));
}

TEST_F(Suspending, AJobThatIsStoppedWhileAwayHoldsNoRoomUntilItGoesOn) {
  Job& job = run_full(suspendable(12, Priority::kLow));
  Job& urgent = run_full(isolated(12));
  job.cuda()->is_stopped = true;
  urgent.end();
  machine.wait(1min);
  EXPECT_EQ(state_of(job), "suspended");
  EXPECT_HAS(machine.status_of(job).waiting_for.value_or(""), "to answer");
  EXPECT_HAS(refusal_of(job.resume()), "may be stopped");
  Job& other = run_full(at_priority(Priority::kLow, 12));
  job.cuda()->is_stopped = false;
  EXPECT_FALSE(comes_back(job, 1min));
  other.end();
  EXPECT_TRUE(comes_back(job));
}

TEST_F(Suspending, StopWorksOnASuspendedJob) {
  Job& job = run_full(suspendable(12));
  ASSERT_EQ(refusal_of(job.suspend()), "");
  EXPECT_HAS(refusal_of(machine.call(protocol::Resize{job.name(), kGiB})), "is suspended");
  EXPECT_EQ(refusal_of(job.stop()), "");
  EXPECT_TRUE(machine.status().slices.empty());
}

// The agent is killed at each of its calls in turn, from the request until the victim is back.
TEST(SuspendingAcrossCrashes, TheNextAgentFinishesWhatTheLastBegan) {
  for (int calls = 0, crashes = 1; crashes > 0; calls += 3) {
    SCOPED_TRACE(calls);
    Machine machine;
    Job& victim = machine.run(suspendable(12, Priority::kLow));
    victim.fill();
    machine.wait(1s);
    crashes = 0;
    const auto reaches = [&](const std::function<bool()>& goal) {
      while (machine.wait_until([&] { return goal() || !machine.has_agent(); }) && !goal()) {
        ++crashes;
        machine.start_agent();
      }
      return goal();
    };
    system_calls().die_after(calls);
    Job& urgent = machine.submit(isolated(12), {.wait = kForever});
    ASSERT_TRUE(reaches([&] { return urgent.is_running(); }));
    urgent.fill();
    urgent.end();
    ASSERT_TRUE(reaches([&] { return victim.cuda()->is_running(); }));
    EXPECT_EQ(victim.cuda()->trips, 1);
  }
}

TEST_F(Suspending, AnOlderAgentWouldLeaveASuspendedJobsRecordAlone) {
  Job& job = run_full(suspendable(1));
  const std::string path = fmt::format("{}/{}.json", machine.state.slice_records(), job.slice().id);
  ASSERT_EQ(refusal_of(job.suspend()), "");
  EXPECT_HAS(read_file(path).value_or(""), R"({"version":2,)");
  machine.restart_agent(Ending::kCrash);
  EXPECT_EQ(machine.status_of(job).waiting_for, "'gpuslice resume'");
  ASSERT_EQ(refusal_of(job.resume()), "");
  EXPECT_HAS(read_file(path).value_or(""), R"({"version":1,)");
}

TEST(HostMemory, IsTheLeastThatTheMachineAndEachEnclosingCgroupHave) {
  const TemporaryDirectory root;
  const auto put = [&](const std::string& path, const std::string& text) {
    make_directory(parent_path(root.path() + path), 0700);
    replace_file(root.path() + path, text + "\n");
  };
  const auto room = [&] {
    const HostRoom found = host_room_for({{.pid = 7}}, root.path());
    return fmt::format("{} in {}", found.free, found.where);
  };
  EXPECT_THROW(room(), Error);
  put("/proc/meminfo", "MemFree: 1 kB\nMemAvailable:   10 kB");
  put("/proc/7/cgroup", "4:cpu,memory:/old/job\n3:pids:/other\n0::/user.slice/a:b");
  put("/sys/fs/cgroup/user.slice/a:b/memory.max", "max");
  put("/sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1");
  EXPECT_EQ(room(), "10240 in the host");
  put("/sys/fs/cgroup/user.slice/memory.max", "9000");
  put("/sys/fs/cgroup/user.slice/memory.current", "8000");
  put("/sys/fs/cgroup/user.slice/memory.stat", "anon 5000\ninactive_file 1000\nactive_file 2000");
  EXPECT_EQ(room(), "4000 in its cgroup /user.slice");
  put("/sys/fs/cgroup/user.slice/a:b/memory.high", "3000");
  EXPECT_EQ(room(), "3000 in its cgroup /user.slice/a:b");
  put("/sys/fs/cgroup/memory/memory.limit_in_bytes", "2000");
  put("/sys/fs/cgroup/memory/memory.usage_in_bytes", "1500");
  put("/sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500");
  EXPECT_EQ(room(), "1000 in its cgroup /");
}

}  // namespace
}  // namespace gpuslice::rig
