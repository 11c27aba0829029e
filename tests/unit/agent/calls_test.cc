// Calls mean what they say, and are refused if the agent could not keep to that.
#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

TEST(Features, ThatTheAgentLacksGetARequestRefusedAndNotQueued) {
  Machine machine;
  EXPECT_HAS(machine.refusal_of(isolated(4), {.wait = kForever, .needs = {"needs", "telepathy"}}),
             "lacks the feature 'telepathy'");
}

TEST(Features, ThatTheAgentListsCanAllBeNeeded) {
  Machine machine;
  const protocol::Reply reply = machine.answer_to(machine.call(protocol::AskConfiguration{}));
  const std::vector<std::string>& features = std::get<protocol::Configuration>(reply).features;
  EXPECT_FALSE(features.empty());
  EXPECT_EQ(machine.refusal_of(isolated(4), {.needs = features}), "");
}

TEST(Stop, IsAnsweredOnlyWhenTheJobHasGoneAndItsRoomIsFree) {
  Machine machine;
  Job& job = machine.run(isolated(16));
  job.fill();
  EXPECT_EQ(refusal_in(machine.answer_to(job.stop())), "");
  EXPECT_TRUE(job.is_over());
  EXPECT_FALSE(machine.agent_knows(job.slice().id));
}

TEST(Stop, TakesARequestOutOfTheQueue) {
  Machine machine;
  machine.run(isolated(16));
  Job& queued = machine.enqueue(isolated(16));
  EXPECT_EQ(refusal_in(machine.answer_to(queued.stop())), "");
  EXPECT_EQ(queued.refusal(), protocol::kTakenOutOfQueue);
}

TEST(Leases, ThatLimitNothingCannotBeResizedOrShareAGpuWithACappedJob) {
  Machine machine;
  const Request request{.key = "pod",
                        .name = "pod",
                        .demand = isolated(4),
                        .lease = Lease{.uid = geteuid(), .enforced = false}};
  EXPECT_EQ(refusal_in(machine.answer_to(machine.call(protocol::Acquire{request}))), "");
  EXPECT_HAS(refusal_in(machine.answer_to(machine.call(protocol::Resize{"pod", kGiB}))),
             "has no limits to change");
  EXPECT_HAS(machine.refusal_of(isolated(4)), "has jobs with no memory cap");
}

TEST(Waits, ForTheSameGpusDoNotEachKeepOneFromTheOther) {
  Machine machine({.gpus = 2});
  const Demand both{.memory = 12 * kGiB, .gpu_count = 2};
  Job& running = machine.run(both);
  Job& single = machine.enqueue(on_gpu(0, isolated(12)));
  Job& first = machine.enqueue(both, {.uid = geteuid() + 1});  // It gets GPU 1's reservation,
  const Job& second = machine.enqueue(both, {.uid = geteuid() + 2});  // and this one GPU 0's next.
  running.end();
  ASSERT_TRUE(starts(machine, single));
  single.end();
  ASSERT_TRUE(starts(machine, first));
  first.end();
  EXPECT_TRUE(starts(machine, second));
}

TEST(Waits, EndOnTimeWithTheReason) {
  Machine machine;
  machine.run(isolated(16));
  const Job& job = machine.enqueue(isolated(4), {.wait = 10min});
  machine.wait(10min - 1s);
  EXPECT_TRUE(job.is_asking());
  machine.wait(1s);
  EXPECT_HAS(job.refusal(), "gave up after 10m");
  EXPECT_HAS(job.refusal(), "no room");
}

}  // namespace
}  // namespace gpuslice::rig
