// A restart changes nothing. Callers come back to the new agent in the reverse of their order.
#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

using Names = std::vector<std::string>;

class Restart : public testing::TestWithParam<Ending> {
 protected:
  void restart() { machine_.restart_agent(GetParam()); }

  Job& enqueue(const std::string& name, uid_t user = 0) {
    return machine_.enqueue(isolated(12), {.name = name, .uid = geteuid() + user});
  }

  // Ends the one job that is running, and returns the name of the next.
  std::string serve_next() {
    const auto running = [this] { return std::ranges::find_if(machine_.jobs, &Job::is_running); };
    running()->end();
    return machine_.wait_until([&] { return running() != machine_.jobs.end(); }) ? running()->name()
                                                                                 : "nobody";
  }

  Machine machine_;
};

INSTANTIATE_TEST_SUITE_P(, Restart, testing::Values(Ending::kCrash, Ending::kClean),
                         [](const auto& test) { return test.index == 0 ? "Crash" : "Clean"; });

TEST_P(Restart, KeepsRunningJobsAndFreesThoseThatEndedMeanwhile) {
  machine_.run(isolated(8));
  machine_.run(isolated(4), {.is_lease = true});
  Job& ended = machine_.run(isolated(4));
  machine_.end_agent(GetParam());
  ended.end();
  machine_.start_agent();
  EXPECT_HAS(machine_.refusal_of(isolated(5)), "has 4");
}

TEST_P(Restart, KeepsTheOrderOfTheQueue) {
  machine_.run(isolated(12));
  for (const char* name : {"a", "b", "c", "d"}) enqueue(name);
  restart();
  machine_.wait(15ms);  // Only the last is back.
  restart();
  EXPECT_EQ((Names{serve_next(), serve_next(), serve_next(), serve_next()}),
            (Names{"a", "b", "c", "d"}));
}

TEST_P(Restart, KeepsWhoseTurnItIs) {
  machine_.run(isolated(12));
  for (const char* name : {"ada1", "ada2"}) enqueue(name, 1);
  for (const char* name : {"bob1", "bob2"}) enqueue(name, 2);
  for (const char* name : {"ada1", "bob1", "ada2", "bob2"}) {
    EXPECT_EQ(serve_next(), name);
    restart();
  }
}

TEST_P(Restart, LetsNoNewcomerTakeRoomThatFellFreeMeanwhile) {
  Job& running = machine_.run(isolated(12));
  const Job& queued = enqueue("queued");
  machine_.end_agent(GetParam());
  running.end();
  const Job& newcomer = machine_.submit(isolated(12), {.wait = kForever});
  machine_.start_agent();
  EXPECT_TRUE(starts(machine_, queued));
  EXPECT_TRUE(newcomer.is_asking());
}

TEST_P(Restart, KeepsTheRoomThatIsBeingKeptForALargeRequest) {
  Job& first = machine_.run(isolated(8));
  machine_.run(isolated(8));
  enqueue("large");
  first.end();
  machine_.wait(1s);
  restart();
  EXPECT_HAS(machine_.refusal_of(isolated(8)), "is kept for 'large'");
}

TEST_P(Restart, WaitsOnlyAMomentForACallerThatDoesNotComeBack) {
  Job& running = machine_.run(isolated(12));
  Job& gone = machine_.enqueue(isolated(12), {.is_lease = true});
  const Job& next = enqueue("next");
  machine_.end_agent(GetParam());
  gone.end();
  running.end();
  machine_.start_agent();
  EXPECT_TRUE(starts(machine_, next, 3s));
}

TEST_P(Restart, DoesNotLengthenAWait) {
  machine_.run(isolated(12));
  const Job& job = machine_.enqueue(isolated(12), {.wait = 1min});
  machine_.wait(50s);
  restart();
  machine_.wait(11s);
  EXPECT_HAS(job.refusal(), "gave up after");
}

TEST_P(Restart, KeepsAJobsMpsDaemon) {
  const Job& job = machine_.run(overlap(4));
  restart();
  EXPECT_EQ(machine_.run(overlap(4)).mps_server(), job.mps_server());
  EXPECT_EQ(machine_.status().gpus[0].memory_unmanaged, 0);
}

TEST(Crash, InTheMiddleOfAStopLeavesItForTheNextAgentToFinish) {
  Machine machine;
  Job& job = machine.run(isolated(4));
  const FakeCallerPtr stop = job.stop();
  ASSERT_TRUE(machine.wait_until([&] { return machine.transcript.count("stopping, for") > 0; }));
  stop->hang_up(machine.loop);
  machine.restart_agent(Ending::kCrash);
  ASSERT_TRUE(job.is_running());
  EXPECT_TRUE(machine.wait_until([&] { return job.is_over(); }));
}

}  // namespace
}  // namespace gpuslice::rig
