// A shortage gives a prompt refusal or a wait, and all is well once it has passed.
#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

class Shortage : public testing::TestWithParam<Resource> {
 protected:
  Machine machine_;
};

INSTANTIATE_TEST_SUITE_P(, Shortage,
                         testing::Values(Resource::kDescriptors, Resource::kDisk,
                                         Resource::kMemory),
                         [](const auto& test) { return name_of(test.param); });

TEST_P(Shortage, RefusesANewRequestAtOnceAndLeavesNothingOfIt) {
  system_calls().run_out_of(GetParam());
  const Job& job = machine_.submit(isolated(16));
  machine_.wait(100ms);
  EXPECT_HAS(job.refusal(), "cannot ");
  system_calls().heal();
  EXPECT_EQ(machine_.refusal_of(isolated(16)), "");
}

TEST_P(Shortage, CostsNoJobItsSliceAndNoRequestItsPlace) {
  machine_.run(isolated(4));
  Job& ends = machine_.run(isolated(12));
  const Job& first = machine_.enqueue(isolated(12));
  const Job& second = machine_.enqueue(isolated(12));
  system_calls().run_out_of(GetParam());
  ends.end();
  machine_.wait(5min);
  system_calls().heal();
  EXPECT_TRUE(starts(machine_, first, 2s));
  EXPECT_TRUE(second.is_asking());
}

TEST_P(Shortage, KeepsTheAgentFromBeingReady) {
  system_calls().run_out_of(GetParam());
  EXPECT_HAS(machine_.why_not_ready(), "the agent cannot grant");
  system_calls().heal();
  machine_.wait(2s);
  EXPECT_EQ(machine_.why_not_ready(), "");
}

TEST_P(Shortage, DoesNotMakeTheAgentSpin) {
  Job& ends = machine_.run(isolated(12));
  machine_.enqueue(isolated(12));
  system_calls().run_out_of(GetParam());
  ends.end();
  const int before = machine_.gpus[0].reads;
  machine_.wait(1min);
  EXPECT_LT(machine_.gpus[0].reads - before, 120);
}

TEST(NoThreads, FailsAStopThatCanThenBeMadeAgain) {
  Machine machine;
  Job& job = machine.run(isolated(4));
  machine.loop.lacks_threads = true;
  EXPECT_HAS(refusal_in(machine.answer_to(job.stop())), "cannot start a thread");
  EXPECT_EQ(machine.status_of(job).state, SliceState::kRunning);
  machine.loop.lacks_threads = false;
  EXPECT_EQ(refusal_in(machine.answer_to(job.stop())), "");
  EXPECT_TRUE(job.is_over());
}

TEST(NoThreads, IsNotHeldAgainstAnMpsDaemon) {
  Machine machine;
  const Job& job = machine.run(overlap(4));
  machine.loop.lacks_threads = true;
  machine.wait(1min);
  machine.loop.lacks_threads = false;
  EXPECT_EQ(machine.run(overlap(4)).mps_server(), job.mps_server());
  EXPECT_EQ(warnings_of(machine, job), "");
}

TEST(NoThreads, PutsOffTheStartOfMps) {
  Machine machine;
  machine.loop.lacks_threads = true;
  EXPECT_HAS(machine.refusal_of(overlap(4)), "cannot start a thread");
  const Job& queued = machine.enqueue(overlap(4));
  machine.wait(1min);
  machine.loop.lacks_threads = false;
  EXPECT_TRUE(starts(machine, queued, 40s));
}

TEST(NoThreads, DoesNotLetAUserPastALimitThatGoesByName) {
  Machine machine({.settings = "limits: {users: {ada: {slices: 0}}}"});
  machine.loop.lacks_threads = true;
  const Job& job = machine.submit(isolated(4), {.wait = kForever});
  EXPECT_FALSE(starts(machine, job, 1min));
  machine.loop.lacks_threads = false;
  EXPECT_TRUE(starts(machine, job, 3s));
}

// The agent starts beside a job and a queue, grants, resizes and frees. `trouble` comes after so
// many of its calls. False if it made fewer.
bool live_through(void (SystemCalls::*trouble)(int), int calls) {
  SCOPED_TRACE(fmt::format("after {} calls", calls));
  Machine machine;
  Job& stays = machine.run(overlap(2));
  stays.start_cuda();
  Job& ends = machine.run(isolated(12));
  ends.fill();
  Job& queued = machine.enqueue(isolated(12));
  machine.end_agent(Ending::kCrash);

  (system_calls().*trouble)(calls);
  const auto carry_on = [&](const std::function<bool()>& is_done) {
    for (int attempt = 0; attempt < 3 && !is_done(); ++attempt) {
      if (!machine.has_agent()) machine.start_agent();
      std::ignore = machine.wait_until([&] { return is_done() || !machine.has_agent(); });
    }
    EXPECT_TRUE(is_done());
  };
  ends.end(5ms);
  carry_on([&] { return !queued.is_asking(); });
  const auto resize = machine.call(protocol::Resize{stays.name(), 3 * kGiB});
  carry_on([&] { return resize->answer().has_value(); });
  const bool was_troubled = !system_calls().is_counting_down();
  system_calls().heal();

  if (!machine.has_agent()) machine.start_agent();
  EXPECT_TRUE(queued.fill());
  queued.end();
  const Bytes limit = resize->answer_if<protocol::Done>() != nullptr ? 3 * kGiB : 2 * kGiB;
  EXPECT_EQ(stays.cuda()->limit(0), limit);
  EXPECT_EQ(machine.status().gpus[0].memory_granted, limit);
  return was_troubled;
}

TEST(EachCall, MayFail) {
  int calls = 0;
  while (!HasFailure() && live_through(&SystemCalls::fail_one_after, calls)) ++calls;
  EXPECT_GT(calls, 50);
}

TEST(EachCall, MayBeTheAgentsLast) {
  int calls = 0;
  while (!HasFailure() && live_through(&SystemCalls::die_after, calls)) ++calls;
  EXPECT_GT(calls, 50);
}

}  // namespace
}  // namespace gpuslice::rig
