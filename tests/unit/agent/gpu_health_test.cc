// One GPU's trouble is not the others'.
#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

TEST(HungGpu, DelaysOneRoundAndThenNobody) {
  Machine machine({.gpus = 2});
  machine.gpus[0].hang();
  EXPECT_TRUE(starts(machine, machine.submit(isolated(4)), 5s));
  const Job& second = machine.submit(isolated(4));
  ASSERT_TRUE(starts(machine, second, 10ms));
  EXPECT_EQ(second.gpu(), 1);
  EXPECT_HAS(machine.refusal_of(on_gpu(0, isolated(4))), "NVML does not answer");
}

TEST(HungGpu, DoesNotHoldUpCallsThatNeedNoSurvey) {
  Machine machine;
  const Job& lease = machine.run(isolated(4), {.is_lease = true});
  machine.gpus[0].hang();
  const auto query = machine.call(protocol::Query{});
  machine.wait(1s);
  const auto lookup = machine.call(protocol::Lookup{lease.request().key});
  machine.wait(0ms);
  EXPECT_TRUE(lookup->answer_if<protocol::Granted>());
  EXPECT_FALSE(query->answer());
}

TEST(HungGpu, KeepsItsJobsAndServesItsQueueWhenItAnswersAgain) {
  Machine machine;
  machine.run(isolated(8)).fill();
  machine.gpus[0].hang();
  const Job& queued = machine.enqueue(isolated(8));
  machine.wait(1min);
  machine.gpus[0].wake();
  EXPECT_TRUE(starts(machine, queued, 2s));
}

TEST(HungGpu, AtTheAgentsStartJoinsLaterWithItsJobsAndItsDaemon) {
  Machine machine({.gpus = 2});
  Job& job = machine.run(on_gpu(1, overlap(12)));
  job.fill();
  machine.gpus[1].hang();
  machine.restart_agent(Ending::kCrash);
  EXPECT_TRUE(starts(machine, machine.submit(isolated(16)), 100ms));
  EXPECT_EQ(machine.status().missing_gpus, std::vector{1});

  machine.gpus[1].wake();
  EXPECT_HAS(machine.refusal_of(overlap(4)), "no room");
  EXPECT_EQ(machine.run(overlap(3)).mps_server(), job.mps_server());
}

TEST(HungGpu, AtTheAgentsStartHasItsDaemonsRecordPutBack) {
  Machine machine({.gpus = 2});
  const Job& job = machine.run(on_gpu(1, overlap(4)));
  machine.gpus[1].hang();
  machine.restart_agent(Ending::kCrash);
  remove_tree(machine.state.daemon_records());
  machine.wait(3s);
  machine.gpus[1].wake();
  machine.restart_agent(Ending::kCrash);
  EXPECT_EQ(machine.run(on_gpu(1, overlap(4))).mps_server(), job.mps_server());
}

TEST(HungGpu, AtTheAgentsStartCostsNoRequestItsPlaceInTheQueue) {
  Machine machine({.gpus = 2});
  Job& running = machine.run(on_gpu(1, isolated(12)));
  const Job& named = machine.enqueue(on_gpu(1, isolated(6)));
  const Job& both = machine.enqueue({.memory = 6 * kGiB, .gpu_count = 2});
  machine.gpus[1].hang();
  machine.restart_agent(Ending::kCrash);
  running.end();
  machine.wait(1min);
  machine.gpus[1].wake();
  EXPECT_TRUE(starts(machine, named));
  EXPECT_TRUE(starts(machine, both));
}

TEST(LostGpu, TakesNoNewJobsAndLetsNoneGrow) {
  Machine machine;
  const Job& job = machine.run(isolated(4));
  machine.gpus[0].read_failure = Error(Code::kGpuFault, "it has fallen off the bus");
  EXPECT_HAS(machine.refusal_of(isolated(4)), "it has fallen off the bus");
  EXPECT_HAS(refusal_in(machine.answer_to(machine.call(protocol::Resize{job.name(), 8 * kGiB}))),
             "is unhealthy");
}

TEST(Xid, NamesTheGpusJobsAndKeepsNewOnesOffUntilAContextCanBeMade) {
  Machine machine({.gpus = 2});
  const Job& hit = machine.run(on_gpu(0, isolated(4)));
  const Job& spared = machine.run(on_gpu(1, isolated(4)));
  machine.gpus[0].context_failure = Error(Code::kGpuFault, "no context");
  machine.gpus[0].report_xid();
  const Job& queued = machine.enqueue(on_gpu(0, isolated(4)));
  EXPECT_HAS(warnings_of(machine, hit), "Xid error 79");
  EXPECT_EQ(warnings_of(machine, spared), "");
  EXPECT_FALSE(starts(machine, queued, 1min));
  machine.gpus[0].context_failure.reset();
  EXPECT_TRUE(starts(machine, queued, 12s));
}

}  // namespace
}  // namespace gpuslice::rig
