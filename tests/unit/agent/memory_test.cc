// Memory that is granted is really there. The rig fails any test in which it is not.
#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

TEST(Memory, OfADeadJobIsGrantedAsSoonAsItHasDrained) {
  Machine machine;
  Job& dead = machine.run(isolated(12));
  dead.fill();
  const Job& next = machine.enqueue(isolated(12));
  dead.end(2s);
  EXPECT_FALSE(starts(machine, next, 1990ms));
  EXPECT_TRUE(starts(machine, next, 100ms));
}

TEST(Memory, ThatIsDrainingIsWaitedForEvenByARequestThatDoesNotQueue) {
  Machine machine;
  Job& dead = machine.run(isolated(12));
  dead.fill();
  dead.end(2s);
  EXPECT_TRUE(starts(machine, machine.submit(isolated(12))));
}

// NVML is read first and the ledgers second, so the neighbour's charge is seen and its memory is
// not.
TEST(Memory, ThatIsDrainingIsNotTakenForThatOfANeighbourWhichStartsBetweenReadings) {
  for (const bool has_context : {false, true}) {
    Machine machine;
    Job& neighbour = machine.run(isolated(8));
    if (has_context) neighbour.start_cuda();
    Job& dead = machine.run(isolated(8));
    dead.fill();
    const Job& next = machine.enqueue(isolated(8));
    machine.gpus[0].read_time = 20ms;

    dead.end(1s);
    machine.wait(10ms);
    neighbour.fill(100ms);
    EXPECT_FALSE(starts(machine, next, 900ms));
    EXPECT_TRUE(starts(machine, next, 200ms));
  }
}

TEST(Memory, ThatWasDrainingWhenTheAgentStartedIsNotGranted) {
  Machine machine;
  Job& dead = machine.run(isolated(12));
  dead.fill();
  machine.end_agent(Ending::kCrash);
  dead.end(2s);
  machine.start_agent();
  const Job& next = machine.submit(isolated(12));
  EXPECT_FALSE(starts(machine, next, 1900ms));
  EXPECT_TRUE(starts(machine, next));
}

TEST(Memory, OfAJobThatDiedWhileItsGpuCouldNotBeReadIsNotGranted) {
  Machine machine;
  Job& neighbour = machine.run(isolated(8));
  Job& dead = machine.run(isolated(8));
  const Job& next = machine.enqueue(isolated(8));
  machine.gpus[0].read_failure = Error(Code::kGpuFault, "the GPU is lost");
  dead.fill();
  dead.end(2s);
  machine.wait(1500ms);
  neighbour.fill(100ms);
  machine.gpus[0].read_failure.reset();
  machine.status();
  EXPECT_FALSE(starts(machine, machine.submit(isolated(1), {.wait = kForever}), 400ms));
  EXPECT_TRUE(starts(machine, next));
}

TEST(Memory, ThatIsDrainingIsWaitedForBeforeMpsStartsOnAFullGpu) {
  Machine machine;
  machine.run(isolated(8));
  Job& dead = machine.run(isolated(8));
  dead.fill();
  dead.end(2s);
  const Job& next = machine.submit(overlap(4));
  machine.wait(1990ms);
  EXPECT_EQ(machine.mps.starts, 0);
  EXPECT_TRUE(starts(machine, next, 100ms + machine.mps.start_time));
}

TEST(Memory, OfAJobThatDiesBetweenReadingsIsNotPutDownToAProgramOutsideGpuslice) {
  Machine machine;
  Job& dead = machine.run(isolated(8));
  dead.fill();
  machine.wait(1min);
  machine.gpus[0].read_time = 20ms;
  machine.call(protocol::Query{});
  machine.wait(10ms);
  dead.end(1s);
  EXPECT_EQ(machine.run({.share = Fraction{1, 2}, .mode = Mode::kIsolated}).allowance(0), 8 * kGiB);
}

TEST(Memory, StaysWithAJobUntilItsLastProcessHasLeftTheGpu) {
  Machine machine;
  Job& job = machine.run(isolated(12));
  job.start_cuda();
  const Job& next = machine.enqueue(isolated(12));
  job.end_command_only();
  EXPECT_FALSE(starts(machine, next, 1min));
  job.end();
  EXPECT_TRUE(starts(machine, next, 2s));
}

TEST(Memory, ThatAShrunkJobStillHoldsIsNotGranted) {
  Machine machine;
  Job& job = machine.run(isolated(12));
  job.fill();
  EXPECT_EQ(refusal_in(machine.answer_to(machine.call(protocol::Resize{job.name(), kGiB}))), "");
  const Job& next = machine.enqueue(isolated(12));
  job.cuda()->free_all_but_contexts();
  EXPECT_TRUE(starts(machine, next, 2s));
}

TEST(Memory, ThatAShrunkJobIsChargedForIsNotForgottenWhenAReadFails) {
  for (int calls = 0; calls < 5; ++calls) {
    Machine machine;
    Job& job = machine.run(isolated(12));
    job.fill(100ms);
    machine.answer_to(machine.call(protocol::Resize{job.name(), kGiB}));
    machine.wait(10ms);
    system_calls().fail_one_after(calls);
    EXPECT_NE(machine.refusal_of(isolated(12)), "");
  }
}

TEST(Memory, ThatAShrunkJobHeldIsStillDrainingIfItDiesBetweenReadings) {
  Machine machine;
  Job& neighbour = machine.run(isolated(8));
  Job& shrunk = machine.run(isolated(8));
  shrunk.fill();
  machine.answer_to(machine.call(protocol::Resize{shrunk.name(), kGiB}));
  machine.wait(1s);
  machine.gpus[0].read_time = 20ms;
  const Job& next = machine.submit(isolated(7), {.wait = kForever});
  machine.wait(10ms);
  shrunk.end(1s);
  neighbour.fill(100ms);
  EXPECT_FALSE(starts(machine, next, 900ms));
  EXPECT_TRUE(starts(machine, next));
}

TEST(Memory, ThatIsDrainingIsWaitedForByAJobThatGrows) {
  Machine machine;
  Job& growing = machine.run(isolated(2));
  growing.start_cuda();
  Job& dead = machine.run(isolated(12));
  dead.fill();
  dead.end(2s);
  const auto resize = machine.call(protocol::Resize{growing.name(), 12 * kGiB});
  EXPECT_EQ(refusal_in(machine.answer_to(resize)), "");
  EXPECT_EQ(growing.cuda()->limit(0), 12 * kGiB);
}

TEST(Memory, OfAProgramOutsideGpusliceIsNotGranted) {
  Machine machine;
  const pid_t program = invent_pid();
  machine.gpus[0].allocate(program, 8 * kGiB);
  EXPECT_HAS(machine.refusal_of(isolated(12)), "programs outside gpuslice hold 8");
  machine.gpus[0].free_all_of(program);
  EXPECT_EQ(machine.refusal_of(isolated(12)), "");
}

TEST(Memory, OfAProgramOutsideGpusliceIsNotTakenForThatOfAJobWhichIsStarting) {
  Machine machine;
  machine.gpus[0].allocate(invent_pid(), 8 * kGiB);
  machine.wait(1min);
  Job& job = machine.run(isolated(8));
  machine.enqueue(isolated(8));
  machine.wait(1min);
  job.fill(100ms);
  EXPECT_HAS(machine.refusal_of(isolated(8)), "no room");
}

TEST(Memory, OfAUsersMpsServerIsKeptWhileThatRestarts) {
  Machine machine;
  machine.run(overlap(4), {.uid = geteuid() + 1});
  machine.mps.cannot_start_on = {0};
  machine.mps.on(0)->health = FakeDaemon::Health::kServerDead;
  machine.wait(10s);
  EXPECT_HAS(machine.refusal_of(isolated(12)), "no room");
  EXPECT_EQ(machine.refusal_of(isolated(11)), "");
}

TEST(Memory, IsKeptForARequestThatWaitsForMps) {
  for (const auto wait : {std::optional<Milliseconds>(), std::optional(kForever)}) {
    Machine machine;
    machine.mps.start_time = 10s;
    const Job& first = machine.submit(overlap(12), {.wait = wait});
    machine.wait(1s);
    const Job& later = machine.enqueue(isolated(12), {.uid = geteuid() + 1});
    EXPECT_TRUE(starts(machine, first));
    EXPECT_TRUE(later.is_asking());
  }
}

TEST(Memory, IsKeptForARequestThatWaitsForItToDrain) {
  Machine machine;
  Job& dead = machine.run(isolated(8));
  dead.fill();
  dead.end(2s);
  const Job& first = machine.submit(isolated(12));
  machine.wait(1s);
  EXPECT_HAS(machine.refusal_of(isolated(8)), "no room");
  EXPECT_TRUE(starts(machine, first));
}

}  // namespace
}  // namespace gpuslice::rig
