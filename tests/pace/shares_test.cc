// What jobs receive, by the model GPU's own count.
#include <gtest/gtest.h>

#include <numeric>

#include "model.h"

namespace gpuslice::quota::pace::model {
namespace {

constexpr Nanos kShort = 50 * kMicrosecond;
constexpr Nanos kLong = 20 * kMillisecond;

double sum(const std::vector<double>& shares) {
  return std::accumulate(shares.begin(), shares.end(), 0.0);
}

TEST(Shares, ALoneJobGetsItsShareWhateverItsKernels) {
  for (const int share : {10, 25, 50, 75}) {
    for (const Nanos kernel : {kShort, kMillisecond, kLong}) {
      for (const int sync_every : {0, 1}) {
        Machine machine;
        machine.add_job(percent(share), {.kernels = {kernel}, .sync_every = sync_every});
        EXPECT_NEAR(machine.measure(4 * kSecond)[0], share, 1) << kernel << " " << sync_every;
      }
    }
  }
}

TEST(Shares, ACeilingHoldsInEverySecondEvenAfterIdling) {
  for (const Nanos kernel : {kShort, 5 * kMillisecond}) {
    Machine machine;
    Process& process = *machine.add_job(percent(20), {.kernels = {kernel}}).processes[0];
    for (int second = 0; second < 3; ++second) EXPECT_NEAR(machine.measure(kSecond)[0], 20, 1.5);
    Job& idler = machine.add_job(percent(20), {.kernels = {kernel},
                                               .sync_every = static_cast<int>(kSecond / kernel / 2),
                                               .pause = 2 * kSecond});
    process.kill();
    for (int second = 0; second < 10; ++second) EXPECT_LT(machine.measure(kSecond)[1], 23.5);
    EXPECT_GT(idler.received(), kSecond);
  }
}

TEST(Shares, StreamsAndProcessesShareOneAllowanceAndDoNotPayForEachOther) {
  for (const int processes : {1, 2, 5}) {
    for (const int streams : {1, 4}) {
      Machine machine;
      const Job& job = machine.add_job(
          percent(40), {.kernels = {kMillisecond, 3 * kMillisecond, kShort}, .streams = streams},
          processes);
      EXPECT_NEAR(machine.measure(10 * kSecond)[0], 40, 1.5) << processes << " " << streams;
      EXPECT_NEAR(static_cast<double>(job.records[0].busy_ns) / static_cast<double>(job.received()),
                  1, 0.02);
    }
  }
}

TEST(Shares, AKernelWhoseTimeDependsOnItsArgumentsPaysForWhatItTook) {
  Machine machine;
  std::vector<Nanos> kernels(40, kShort);
  kernels.push_back(kLong);
  machine.add_job(percent(30), {.kernels = kernels, .one_name = true});
  machine.run_for(3 * kSecond);  // until a sample has caught a long run
  EXPECT_NEAR(machine.measure(20 * kSecond)[0], 30, 2);
}

// Beside a neighbour or a sibling, a longer run looks like one that a time slice interrupted.
TEST(Shares, AKernelThatVariesOrGrowsDoesNotHideBehindOtherProcesses) {
  constexpr Nanos kLonger = 900 * kMicrosecond;
  std::vector<Nanos> grows(2000, kShort);
  grows.resize(100'000, kLonger);
  for (const auto& kernels : {grows, {kShort, kShort, kShort, kLonger}}) {
    for (const int processes : {1, 3}) {
      for (const int sync_every : {10, 200}) {
        Machine machine;
        machine.add_job(percent(25),
                        {.kernels = kernels, .one_name = true, .sync_every = sync_every},
                        processes);
        machine.add_job(percent(75), {});
        machine.run_for(4 * kSecond);
        const std::vector<double> shares = machine.measure(3 * kSecond);
        SCOPED_TRACE(testing::Message() << kernels.size() << " " << processes << " " << sync_every);
        EXPECT_NEAR(shares[0], 25, 3);
        EXPECT_NEAR(shares[1], 75, 3);
      }
    }
  }
}

TEST(Shares, EveryLaunchOfAShortStepIsSampledSoonerOrLater) {
  Machine machine;
  std::vector<Nanos> kernels(5, kShort);
  kernels.back() = 3 * kMillisecond;
  machine.add_job(percent(25), {.kernels = kernels, .one_name = true, .sync_every = 5});
  machine.run_for(2 * kSecond);
  EXPECT_NEAR(machine.measure(4 * kSecond)[0], 25, 3);
}

TEST(Shares, RareLongRunsOfAShortKernelDoNotEscapeBySampling) {
  Machine machine;
  std::vector<Nanos> kernels(1000, 5 * kMicrosecond);
  kernels.push_back(5 * kLong);
  machine.add_job(percent(30),
                  {.kernels = kernels, .one_name = true, .sync_every = 1, .pause = kShort});
  machine.run_for(3 * kSecond);
  EXPECT_NEAR(machine.measure(20 * kSecond)[0], 30, 3);
}

TEST(Shares, VeryLongKernelsAreNotMistakenForRanksThatWait) {
  for (const int processes : {1, 4}) {
    Machine machine;
    machine.add_job(percent(25), {.kernels = {300 * kMillisecond}}, processes);
    machine.run_for(20 * kSecond);
    EXPECT_NEAR(machine.measure(200 * kSecond)[0], 25, 2) << processes;
  }
}

TEST(Shares, ThirtyAndSeventyFillTheGpu) {
  for (const Nanos first : {kShort, kLong}) {
    for (const Nanos second : {kShort, kLong}) {
      Machine machine;
      machine.add_job(percent(30), {.kernels = {first}});
      machine.add_job(percent(70), {.kernels = {second}});
      const std::vector<double> shares = machine.measure(4 * kSecond);
      EXPECT_NEAR(shares[0], 30, 1.5);
      EXPECT_NEAR(shares[1], 70, 1.5);
      EXPECT_GT(sum(shares), 98);
    }
  }
}

TEST(Shares, AnyMixOfJobsGetsItsSharesAndFillsTheGpu) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 random(seed);
    Machine machine(seed);
    std::vector<unsigned> wanted;
    for (unsigned left = 100; left != 0; left -= wanted.back()) {
      wanted.push_back(std::min<unsigned>(left, 5 + random() % 45));
      const Nanos kernel = kShort << random() % 9;
      const int streams = 1 + static_cast<int>(random() % 2);
      machine.add_job(percent(wanted.back()), {.kernels = {kernel}, .streams = streams},
                      1 + static_cast<int>(random() % 3));
    }
    machine.run_for(2 * kSecond);
    const std::vector<double> shares = machine.measure(6 * kSecond);
    for (std::size_t job = 0; job < wanted.size(); ++job) {
      EXPECT_NEAR(shares[job], wanted[job], 3) << "seed " << seed << ", job " << job;
    }
    EXPECT_GT(sum(shares), 95) << "seed " << seed;
  }
}

TEST(Shares, AHundredJobsEachGetTheirHundredth) {
  Machine machine;
  for (int job = 0; job < 100; ++job) machine.add_job(percent(1), {});
  const std::vector<double> shares = machine.measure(4 * kSecond);
  EXPECT_GT(std::ranges::min(shares), 0.6);
  EXPECT_LT(std::ranges::max(shares), 1.3);
}

TEST(Shares, LimitsThatAddUpToTooMuchAreStillCeilings) {
  Machine machine;
  machine.add_job(percent(90), {});
  machine.add_job(percent(30), {});
  const std::vector<double> shares = machine.measure(5 * kSecond);
  EXPECT_NEAR(shares[1], 29, 2);
  EXPECT_GT(sum(shares), 98);
}

TEST(Shares, AChangedLimitHoldsWithinAFifthOfASecond) {
  Machine machine;
  Job& job = machine.add_job(percent(10), {});
  for (const int share : {80, 20, 100}) {
    machine.run_for(kSecond);
    job.share = percent(share);
    machine.run_for(kSecond / 5);
    EXPECT_NEAR(machine.measure(kSecond)[0], share, 3);
  }
}

TEST(Burst, ALoneJobHasTheWholeGpuAndGivesItBackWithinHalfASecond) {
  for (const Nanos kernel : {kShort, kLong}) {
    Machine machine;
    machine.add_job(burst(25), {.kernels = {kernel}});
    EXPECT_GT(machine.measure(2 * kSecond)[0], 99);
    Job& neighbour = machine.add_job(percent(75), {});
    machine.run_for(kSecond / 4);
    const std::vector<double> shares = machine.measure(kSecond);
    EXPECT_NEAR(shares[0], 25, 3);
    EXPECT_NEAR(shares[1], 75, 3);
    neighbour.processes[0]->kill();
    machine.run_for(kSecond / 10);
    EXPECT_GT(machine.measure(kSecond)[0], 99);
  }
}

TEST(Burst, BorrowingLeavesNoDebtAndSpareTimeIsSplitEvenly) {
  Machine machine;
  machine.add_job(burst(50), {});
  machine.run_for(5 * kSecond);
  machine.add_job(burst(10), {.kernels = {kShort}});
  const std::vector<double> shares = machine.measure(3 * kSecond);
  EXPECT_GT(shares[0], 55);
  EXPECT_GT(shares[1], 15);
  EXPECT_GT(sum(shares), 98);
}

TEST(NoLimit, SuchJobsTakeOnlyWhatGuaranteesLeave) {
  for (const int share : {30, 70, 100}) {
    Machine machine;
    machine.add_job(kNoLimit, {.kernels = {kShort}});
    machine.add_job(kNoLimit, {.kernels = {kMillisecond}}, 2);
    machine.run_for(kSecond);
    machine.add_job(percent(share), {});
    machine.run_for(8 * kSecond);  // What they queued while unpaced cannot be taken back.
    const std::vector<double> shares = machine.measure(5 * kSecond);
    EXPECT_NEAR(shares[2], share, 3);
    EXPECT_GT(sum(shares), 97);
  }
}

TEST(NoLimit, AGuaranteeMakesUpForWhatSuchAJobHadAlreadyQueued) {
  Machine machine;
  machine.add_job(kNoLimit, {});
  machine.run_for(kSecond);
  machine.add_job(percent(70), {});
  EXPECT_NEAR(machine.measure(5 * kSecond)[1], 70, 2);
  EXPECT_NEAR(machine.measure(kSecond)[1], 70, 3);
}

TEST(NoLimit, SuchAJobIsLeftAloneUnlessAGuaranteeIsPresent) {
  Machine machine;
  const Process& process = *machine.add_job(kNoLimit, {.sync_every = 1}).processes[0];
  machine.add_job(kNoLimit, {});
  machine.run_for(kSecond);
  EXPECT_EQ(process.events_recorded(), 0);

  Job& guaranteed = machine.add_job(percent(50), {});
  machine.run_for(4 * kSecond);
  guaranteed.processes[0]->kill();
  machine.run_for(2 * kSecond);
  const int recorded = process.events_recorded();
  EXPECT_GT(recorded, 0);
  machine.run_for(kSecond);
  EXPECT_EQ(process.events_recorded(), recorded);
}

TEST(UnpacedPrograms, AJobDoesNotPayForAProgramThatTakesNoTurns) {
  for (const Program& unpaced : {Program{}, Program{.sync_every = 5, .pause = kLong}}) {
    Machine machine;
    machine.add_job(percent(30), {});
    Job& outsider = machine.add_job(kNoLimit);
    outsider.has_library = false;
    Process& process = machine.start(outsider, unpaced);
    machine.run_for(kSecond);
    EXPECT_NEAR(machine.measure(4 * kSecond)[0], 30, 2);
    process.kill();
    machine.run_for(kSecond / 4);
    EXPECT_NEAR(machine.measure(kSecond)[0], 30, 2);
  }
}

TEST(UnpacedPrograms, JobsThatDoNotShareAPageKeepToTheirLimits) {
  Machine machine;
  Page elsewhere;
  machine.add_job(percent(20), {});
  Job& other = machine.add_job(percent(45));
  other.pages[0] = &elsewhere;
  machine.start(other, {.kernels = {kShort}});
  machine.run_for(kSecond);
  const std::vector<double> shares = machine.measure(5 * kSecond);
  EXPECT_NEAR(shares[0], 20, 2);
  EXPECT_NEAR(shares[1], 45, 2);
}

TEST(UnderItsShare, AJobIsNotSlowedAndFewOfItsShortKernelsAreMeasured) {
  for (const Program& program :
       {Program{.kernels = {kShort}, .sync_every = 1, .pause = 4 * kShort},
        Program{.kernels = {kShort}, .sync_every = 400, .pause = 60 * kMillisecond},
        Program{.kernels = {kLong}, .sync_every = 1, .pause = 3 * kLong}}) {
    Machine bare;
    Job& reference = bare.add_job(kNoLimit, program);
    bare.run_for(5 * kSecond);
    Machine machine;
    Job& job = machine.add_job(percent(50), program);
    machine.run_for(5 * kSecond);
    EXPECT_GT(job.finished(), reference.finished() * 0.98);
    if (program.pause > kMillisecond) continue;
    EXPECT_LT(job.processes[0]->events_recorded(), job.finished() / 2);
    EXPECT_LT(job.processes[0]->page_accesses(), job.finished() / 10);
  }
}

TEST(UnderItsShare, AJobBesideABusyOneWaitsNoLongerThanTheHardwareWouldMakeIt) {
  const auto finished = [](Share light, Share busy) {
    Machine machine;
    Job& job = machine.add_job(light, {.sync_every = 1, .pause = 4 * kMillisecond});
    machine.add_job(busy, {.kernels = {200 * kMicrosecond}});
    machine.run_for(3 * kSecond);
    return job.finished();
  };
  EXPECT_GT(finished(percent(50), burst(50)), finished(kNoLimit, kNoLimit) * 0.98);
}

}  // namespace
}  // namespace gpuslice::quota::pace::model
