// A machine that is shared from day to day: kept room, drained GPUs, limits and the accounts.
#include <sqlite3.h>

#include <deque>
#include <filesystem>

#include "../samples.h"
#include "protocol/json.h"
#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

const uid_t kNeighbour = geteuid() + 1;

std::string answer_from(Machine& machine, protocol::Call call,
                        Peer peer = Machine::kAdministrator) {
  return refusal_in(machine.answer_to(machine.call(std::move(call), peer)));
}

TEST(KeptRoom, GoesToTheNextJobOfItsNameAheadOfTheQueueThoughTheAgentRestarts) {
  Machine machine;
  Job& server = machine.run(isolated(12), {.name = "server", .keep = 1min});
  const Job& own = machine.enqueue(isolated(12));
  const Job& namesake = machine.enqueue(isolated(12), {.name = "server", .uid = kNeighbour});
  server.fill();
  server.end(1s);
  machine.wait(10s);
  machine.restart_agent(Ending::kCrash);
  machine.wait(40s);
  EXPECT_EQ(machine.status().slices.at(0).state, SliceState::kKept);
  EXPECT_TRUE(
      starts(machine, machine.submit(isolated(12), {.name = "server", .wait = kForever}), 1s));
  EXPECT_TRUE(own.is_asking() && namesake.is_asking());
  EXPECT_EQ(machine.status().slices.size(), 1);
}

TEST(KeptRoom, GoesToTheQueueWhenItsTimeIsUpOrItsOwnerStopsIt) {
  Machine machine;
  machine.run(isolated(12), {.name = "a", .keep = 1min}).end();
  Job& first = machine.enqueue(isolated(12), {.name = "b", .keep = 1h});
  EXPECT_FALSE(starts(machine, first, 58s));
  ASSERT_TRUE(starts(machine, first, 4s));
  EXPECT_EQ(refusal_in(machine.answer_to(first.stop())), "");
  const Job& second = machine.enqueue(isolated(12));
  EXPECT_EQ(answer_from(machine, protocol::Stop{"b"}), "");
  EXPECT_TRUE(starts(machine, second, 1s));
}

TEST(KeptRoom, CountsTowardsItsUsersLimitButNotTwice) {
  Machine machine({.settings = "limits: {everyUser: {memory: 6G}}"});
  machine.run(isolated(4), {.name = "server", .keep = 1min}).end();
  EXPECT_HAS(machine.refusal_of(isolated(4)), "would have 8 GiB");
  EXPECT_EQ(machine.refusal_of(isolated(6), {.name = "server"}), "");
}

TEST(KeptRoom, DoesNotLetALargerSuccessorTakeAQueuedRequestsRoom) {
  Machine machine;
  Job& server = machine.run(isolated(2), {.name = "server", .keep = 1min});
  machine.enqueue(isolated(16));
  server.end();
  EXPECT_HAS(machine.refusal_of(isolated(8), {.name = "server"}), "is kept for");
  EXPECT_EQ(machine.refusal_of(isolated(2), {.name = "server"}), "");
}

TEST(KeptRoom, TakesAShareForTheMemoryThatItComesTo) {
  Machine machine;
  const Demand half{.share = Fraction{1, 2}, .mode = Mode::kIsolated};
  Job& small = machine.run({.memory = kGiB, .compute = 5000, .mode = Mode::kIsolated},
                           {.name = "small", .keep = 1min});
  Job& large = machine.run(half, {.name = "large", .keep = 1min});
  machine.enqueue(isolated(16));
  small.end();
  large.end();
  EXPECT_NE(machine.refusal_of(half, {.name = "small"}), "");
  EXPECT_EQ(machine.refusal_of(half, {.name = "large"}), "");
}

TEST(KeptRoom, LastsNoLongerThanTheRunTimeThatWasLeft) {
  Machine machine({.settings = "limits: {everyUser: {runTime: 30s}}"});
  machine.run(isolated(12), {.name = "hog", .keep = 1h}).end();
  const Job& queued = machine.enqueue(isolated(12));
  EXPECT_FALSE(starts(machine, queued, 28s));
  EXPECT_TRUE(starts(machine, queued, 4s));
}

TEST(Sweeps, SpreadAndYetALargeRequestGetsItsTurn) {
  Machine machine({.gpus = 2});
  Demand trial = isolated(3);
  trial.in_a_sweep = true;
  std::deque<Job*> trials;
  for (int i = 0; i < 4; ++i) EXPECT_EQ(trials.emplace_back(&machine.run(trial))->gpu(), i % 2);
  const Job& whole = machine.enqueue({}, {.uid = kNeighbour});
  int ended = 0;
  for (; whole.is_asking() && ended < 20; ++ended) {
    trials.front()->end();
    trials.pop_front();
    trials.push_back(&machine.submit(trial, {.wait = kForever}));
    machine.wait(5s);
  }
  EXPECT_TRUE(whole.is_running());
  EXPECT_LE(ended, 5);
}

TEST(Drain, TakesNoNewJobAcrossRestartsUntilItIsUndone) {
  Machine machine({.gpus = 2, .settings = "mps: {keepUp: true}"});
  Job& running = machine.run(on_gpu(0, isolated(4)));
  EXPECT_HAS(answer_from(machine, protocol::SetDrained{"0", "mine"}, {1, kNeighbour}), "only root");
  EXPECT_EQ(answer_from(machine, protocol::SetDrained{"0", "fan\n"}), "");
  machine.restart_agent(Ending::kCrash);
  EXPECT_EQ(machine.run(isolated(4)).gpu(), 1);
  EXPECT_HAS(machine.refusal_of(on_gpu(0, isolated(1))), R"(GPU 0 is drained: fan\x0a)");
  EXPECT_TRUE(running.fill());
  machine.wait(5s);
  EXPECT_EQ(machine.mps.on(0), nullptr);
  EXPECT_EQ(machine.why_not_ready(), "");

  const Job& queued = machine.enqueue(on_gpu(0, isolated(1)));
  EXPECT_EQ(answer_from(machine, protocol::SetDrained{"0"}), "");
  EXPECT_TRUE(starts(machine, queued));
  machine.restart_agent(Ending::kCrash);
  EXPECT_EQ(machine.status().gpus[0].drained, std::nullopt);
}

TEST(Drain, ThatCannotBeStoredIsRefused) {
  Machine machine;
  system_calls().run_out_of(Resource::kDisk);
  EXPECT_HAS(answer_from(machine, protocol::SetDrained{"0", "fan"}), "No space left");
  system_calls().heal();
  EXPECT_EQ(machine.refusal_of(isolated(1)), "");
}

TEST(Drain, LetsASuspendedJobComeBackToFinish) {
  Machine machine;
  Demand demand = isolated(4);
  demand.suspendable = true;
  Job& job = machine.run(demand);
  job.fill();
  EXPECT_EQ(refusal_in(machine.answer_to(job.suspend())), "");
  EXPECT_EQ(answer_from(machine, protocol::SetDrained{"0", "fan"}), "");
  EXPECT_EQ(refusal_in(machine.answer_to(job.resume())), "");
}

TEST(Limits, OnComputeCountAllThatAJobCouldUse) {
  Machine machine({.settings = "limits: {everyUser: {compute: 60}}"});
  const Demand third{.memory = kGiB, .compute = 3000, .mode = Mode::kIsolated};
  EXPECT_HAS(machine.refusal_of(isolated(1), {.wait = kForever}), "would have 100%");
  Job& first = machine.run(third);
  machine.run(third);
  EXPECT_HAS(answer_from(machine, protocol::Resize{first.name(), {}, 4000}), "would have 70%");
  const Job& queued = machine.enqueue(third);
  first.end();
  EXPECT_TRUE(starts(machine, queued));
}

TEST(Limits, OnRunTimeHoldAcrossARestartAndLeaveNoRoomKept) {
  Machine machine({.settings = "limits: {everyUser: {runTime: 5m}}"});
  Job& job = machine.run(isolated(16), {.name = "long", .keep = 1h});
  machine.wait(150s);
  machine.restart_agent(Ending::kCrash);
  machine.wait(148s);
  EXPECT_EQ(machine.status_of(job).state, SliceState::kRunning);
  job.expect_to_be_stopped();
  EXPECT_TRUE(starts(machine, machine.enqueue(isolated(16)), 5s));
  EXPECT_HAS(warnings_of(machine, job), "limit on run time, 5m");
}

TEST(Limits, OfAGroupComeBetweenAUsersOwnAndEverybodys) {
  Machine machine({.settings = "limits: {everyUser: {memory: 1G}, users: {61002: {memory: 3G}}, "
                               "groups: {0: {memory: 2G}}}"});
  // The rig's callers are all of group 0.
  EXPECT_HAS(machine.refusal_of(isolated(8), {.uid = 61001}), "the limit is 2 GiB");
  EXPECT_HAS(machine.refusal_of(isolated(8), {.uid = 61002}), "the limit is 3 GiB");
}

class Accounting : public testing::Test {
 protected:
  UsageReport usage(const std::string& by = "user", Timestamp since = 0) {
    const protocol::Reply reply = machine_.answer_to(machine_.call(protocol::AskUsage{since, by}));
    EXPECT_EQ(refusal_in(reply), "");
    return std::get<UsageReport>(reply);
  }
  void run_one() {
    machine_.run(isolated(1)).end();
    machine_.wait(100ms);
  }
  void execute(const std::string& sql) {
    sqlite3* database = nullptr;
    sqlite3_open(file_.c_str(), &database);
    EXPECT_EQ(sqlite3_exec(database, sql.c_str(), nullptr, nullptr, nullptr), SQLITE_OK);
    sqlite3_close(database);
  }

  Machine machine_{{.gpus = 2, .keeps_accounts = true}};
  const std::string file_ = machine_.state.path() + StateDirectory::kAccountsFile;
};

TEST_F(Accounting, FollowsAJobThroughAResizeAndACrashAndCountsItOnce) {
  Job& job = machine_.run({.memory = 4 * kGiB, .gpu_count = 2});
  job.allocate(2 * kGiB - CudaProcess::kContext);
  machine_.wait(80s);
  EXPECT_NEAR(usage().rows.at(0).gpu_seconds, 40, 0.1);
  EXPECT_EQ(answer_from(machine_, protocol::Resize{job.name(), 8 * kGiB}), "");
  machine_.wait(10s);
  machine_.restart_agent(Ending::kCrash);
  machine_.wait(10s);
  job.end();
  machine_.wait(100ms);
  machine_.restart_agent(Ending::kCrash);

  const UsageRow row = usage().rows.at(0);
  EXPECT_EQ(row.jobs, 1);
  EXPECT_NEAR(row.gpu_seconds, 60, 0.1);
  EXPECT_NEAR(row.used_gpu_seconds, 25, 0.1);
  EXPECT_EQ(row.memory_peak, 2 * kGiB);
  EXPECT_NEAR(usage("gpu").rows.at(1).gpu_seconds, 30, 0.1);
}

TEST_F(Accounting, CountsKeptRoomAsGrantedButNotAsAJob) {
  machine_.run(isolated(8), {.name = "server", .keep = 40s}).end();
  machine_.wait(10s);
  EXPECT_NEAR(usage().rows.at(0).gpu_seconds, 5, 0.6);
  machine_.restart_agent(Ending::kCrash);
  machine_.wait(60s);
  const UsageRow row = usage("name").rows.at(0);
  EXPECT_EQ(row.jobs, 1);
  EXPECT_NEAR(row.gpu_seconds, 20, 0.6);  // It is read once a second.
}

TEST_F(Accounting, SumsMadeUpNamesByTheirStem) {
  Demand trial = isolated(1);
  trial.in_a_sweep = true;
  for (const char* name : {"lr-7-41.1", "lr-7-41.2"}) machine_.run(trial, {.name = name});
  for (const char* name : {"llama-3.1", "llama-3.2"}) machine_.run(isolated(1), {.name = name});
  std::map<std::string, std::int64_t> jobs;
  for (const UsageRow& row : usage("name").rows) jobs[row.name.value_or("")] = row.jobs;
  EXPECT_EQ(jobs, (decltype(jobs){{"lr-7", 2}, {"llama-3.1", 1}, {"llama-3.2", 1}}));
}

TEST_F(Accounting, RestoredFromADumpGoesOn) {
  run_one();
  usage();
  execute("PRAGMA user_version = 0");
  run_one();
  EXPECT_EQ(usage().rows.at(0).jobs, 2);
}

TEST_F(Accounting, LeavesOutTimeSpentSuspended) {
  Job& job = machine_.run({.memory = 8 * kGiB, .suspendable = true});
  job.fill();
  machine_.wait(20s);
  EXPECT_EQ(refusal_in(machine_.answer_to(job.suspend())), "");
  machine_.wait(50s);
  EXPECT_NEAR(usage().rows.at(0).gpu_seconds, 10, 1);
}

TEST_F(Accounting, ThatCannotBeStoredWaitsAndStopsNoGrant) {
  std::filesystem::create_directory(file_);
  run_one();
  machine_.wait(30s);
  run_one();
  EXPECT_HAS(answer_from(machine_, protocol::AskUsage{}), "Is a directory");
  std::filesystem::remove(file_);
  EXPECT_EQ(usage().rows.at(0).jobs, 2);
}

TEST_F(Accounting, ThatIsDamagedIsSetAsideAndSaidToBe) {
  replace_file(file_, std::string(8192, 'x'));
  run_one();
  const UsageReport report = usage();
  EXPECT_EQ(report.rows.at(0).jobs, 1);
  EXPECT_HAS(join(report.notes, ""), "history.db.damaged-");
}

TEST_F(Accounting, OfALaterReleaseIsLeftAlone) {
  execute("PRAGMA user_version = 2");
  const std::optional<std::string> before = read_file(file_);
  run_one();
  EXPECT_HAS(answer_from(machine_, protocol::AskUsage{}), "a later release");
  EXPECT_EQ(read_file(file_), before);
}

TEST_F(Accounting, OfVersion1CountsFromTheGivenMomentAndForAsLongAsItIsKept) {
  execute(sample("history-1.sql"));
  const auto now = static_cast<Timestamp>(std::chrono::system_clock::now().time_since_epoch() / 1s);
  execute(fmt::format("UPDATE jobs SET started = started + {0}, ended = ended + {0}", now - 2000));
  EXPECT_EQ(usage().rows.at(0).gpu_seconds, 500);
  const UsageRow half = usage("name", now - 1500).rows.at(0);
  EXPECT_EQ(std::tuple(half.name, half.jobs, half.out_of_memory, half.gpu_seconds),
            std::tuple("train", 1, 1, 250));
  execute("UPDATE jobs SET started = started - 86400, ended = ended - 86400");
  machine_.configure("historyRetention: 1d");
  machine_.wait(2s);
  EXPECT_TRUE(usage().rows.empty());
  machine_.configure("");
  machine_.wait(2s);
  EXPECT_TRUE(usage().rows.empty());
}

TEST_F(Accounting, TakesInTheFirstReleasesHistoryOnce) {
  SliceStatus old = protocol::decode<protocol::HistoryRecord>(sample("0.1.0/history.jsonl")).slice;
  old.ended = std::chrono::system_clock::now().time_since_epoch() / 1s;
  old.started = *old.ended - 8;
  old.gpus = {{.uuid = machine_.gpus[0].device().uuid, .memory_limit = 4 * kGiB}};
  machine_.end_agent(Ending::kClean);
  replace_file(machine_.state.history(), protocol::encode(protocol::HistoryRecord{old}));
  for (int i = 0; i < 2; ++i) {
    machine_.restart_agent(Ending::kClean);
    const UsageRow row = usage().rows.at(0);
    EXPECT_EQ(std::tuple(row.user, row.jobs, row.gpu_seconds), std::tuple(old.user, 1, 2));
  }
}

}  // namespace
}  // namespace gpuslice::rig
