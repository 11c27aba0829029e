// A cleaner may remove any part of the state directory under running jobs.
#include <filesystem>
#include <set>

#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

constexpr Milliseconds kTimeToRestore = 2s;

// The directory itself, and all that is in it.
std::set<std::string> paths_in(const StateDirectory& state) {
  std::set<std::string> paths;
  if (!std::filesystem::exists(state.path())) return paths;
  paths.insert(state.path());
  for (const auto& entry : std::filesystem::recursive_directory_iterator(state.path())) {
    paths.insert(entry.path());
  }
  return paths;
}

class Files : public testing::Test {
 protected:
  Files() { machine_.run(isolated(1)).end(); }  // for the history

  void remove_everything() { remove_tree(machine_.state.path()); }

  void expect_next_agent_to_carry_on() {
    machine_.start_agent();
    EXPECT_EQ(machine_.run(overlap(1)).mps_server(), job_.mps_server());
    job_.end();
    EXPECT_TRUE(starts(machine_, first_));
    EXPECT_TRUE(second_.is_asking());
  }

  Machine machine_;
  Job& job_ = machine_.run(overlap(12));
  const Job& first_ = machine_.enqueue(isolated(12));
  const Job& second_ = machine_.enqueue(isolated(12));
};

TEST_F(Files, AreEachPutBack) {
  machine_.wait(1s);
  const std::set<std::string> before = paths_in(machine_.state);
  EXPECT_GT(before.size(), 15);
  for (const std::string& path : before) {
    remove_tree(path);
    machine_.wait(kTimeToRestore);
    EXPECT_EQ(paths_in(machine_.state), before) << "after removing " << path;
  }
  EXPECT_TRUE(job_.fill());
}

TEST_F(Files, ThatWerePutBackServeTheNextAgent) {
  remove_everything();
  machine_.wait(kTimeToRestore);
  machine_.end_agent(Ending::kCrash);
  expect_next_agent_to_carry_on();
}

TEST_F(Files, ArePutBackByAnAgentThatExits) {
  remove_everything();
  machine_.end_agent(Ending::kClean);
  expect_next_agent_to_carry_on();
}

TEST_F(Files, ArePutBackEvenWhileTheDaemonIsBeingChecked) {
  machine_.mps.check_time = 5s;
  machine_.wait(3s);
  remove_everything();
  machine_.end_agent(Ending::kClean);
  expect_next_agent_to_carry_on();
}

TEST_F(Files, ArePutBackBeforeAGrant) {
  remove_everything();
  Job& job = machine_.submit(isolated(1));
  ASSERT_TRUE(starts(machine_, job, 10ms));
  EXPECT_TRUE(job.fill());
}

TEST_F(Files, ThatCannotBePutBackKeepTheAgentFromBeingReady) {
  system_calls().run_out_of(Resource::kDisk);
  remove_everything();
  machine_.wait(1min);
  EXPECT_HAS(machine_.why_not_ready(), "No space left");
  system_calls().heal();
  machine_.wait(kTimeToRestore);
  EXPECT_EQ(machine_.why_not_ready(), "");
}

TEST_F(Files, GetNoSecondLedgerWhileAProcessHasTheFirst) {
  const std::string ledger = job_.slice().directory + "/" + ledger::kLedgerFile;
  job_.fill();
  remove_tree(ledger);
  machine_.wait(1min);
  EXPECT_FALSE(identity_of(ledger));
  EXPECT_HAS(warnings_of(machine_, job_), "its ledger was removed");
  EXPECT_EQ(machine_.status_of(job_).gpus[0].memory_used, 12 * kGiB);
  job_.end();
  EXPECT_TRUE(starts(machine_, first_, 1s));
}

}  // namespace
}  // namespace gpuslice::rig
