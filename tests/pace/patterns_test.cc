// The launch patterns of real programs, on GPUs whose events and context switches cost more or
// less.
#include <gtest/gtest.h>

#include <numeric>

#include "model.h"

namespace gpuslice::quota::pace::model {
namespace {

constexpr Costs kFreeGpu{};
constexpr Costs kCostlyGpu{.latency = 4000, .event = 500, .context_switch = 25 * kMicrosecond};

constexpr Nanos us(Nanos count) { return count * kMicrosecond; }
constexpr Nanos ms(Nanos count) { return count * kMillisecond; }

struct Result {
  std::vector<double> shares;
  double mean_step;  // of the first job, as are the rest
  double median_step;
  double longest_step;
};

class Patterns : public testing::TestWithParam<Costs> {
 protected:
  const Program eager_step_{.kernels = {us(5)}, .host = us(6), .sync_every = 2000};
  const Program host_bound_{.kernels = {us(10)}, .host = us(48), .sync_every = 300};
  const Program batch_{.sync_every = 100};
  const Program server_{.kernels = {us(250)}, .sync_every = 20, .period = ms(25)};

  static Result finish(Machine& machine, const Job& first, Nanos time) {
    machine.run_for(time / 4);
    const std::vector<double> shares = machine.measure(time);
    const std::vector<Nanos> steps = first.steps();
    if (steps.empty()) return {.shares = shares, .mean_step = 1e18};
    return {.shares = shares,
            .mean_step = first.mean_step(),
            .median_step = static_cast<double>(steps[steps.size() / 2]),
            .longest_step = static_cast<double>(steps.back())};
  }

  static Result run(const std::vector<std::pair<Share, Program>>& jobs, Nanos time = 2 * kSecond) {
    Machine machine(1, GetParam());
    std::vector<Job*> started;
    started.reserve(jobs.size());
    for (const auto& [share, program] : jobs) started.push_back(&machine.add_job(share, program));
    return finish(machine, *started[0], time);
  }

  // Two ranks with four all-reduces in a step of 80 ms, and late in turn.
  static Result train(Share share, Nanos late, int second_gpu = 1,
                      std::optional<Share> neighbours = std::nullopt) {
    Machine machine(1, GetParam());
    Collective collective;
    Job& job = machine.add_job(share);
    for (const int gpu : {0, second_gpu}) {
      machine.start(job, {.kernels = {us(200)},
                          .sync_every = 400,
                          .late = late,
                          .gpu = gpu,
                          .collective = &collective,
                          .collective_every = 100,
                          .overlaps = true});
      if (neighbours) machine.add_job(*neighbours, {.sync_every = 100, .gpu = gpu});
    }
    return finish(machine, job, 8 * kSecond);
  }
};

INSTANTIATE_TEST_SUITE_P(, Patterns, testing::Values(kFreeGpu, kCostlyGpu),
                         [](const auto& gpu) { return gpu.index == 0 ? "FreeGpu" : "CostlyGpu"; });

TEST_P(Patterns, LongLaunchesGetTheirSharesInAnyMix) {
  for (const Nanos first : {ms(1), ms(60), ms(100), ms(300)}) {
    for (const Nanos second : {ms(1), ms(60), ms(300)}) {
      const Result result = run({{percent(30), {.kernels = {first}, .sync_every = 1}},
                                 {percent(70), {.kernels = {second}, .sync_every = 1}}},
                                15 * kSecond);
      EXPECT_NEAR(result.shares[0], 30, 3) << first << " " << second;
      EXPECT_NEAR(result.shares[1], 70, 3) << first << " " << second;
    }
  }
}

TEST_P(Patterns, SoDoSeveralJobsThatFillTheGpuWithThem) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    Machine machine(seed, GetParam());
    std::vector<unsigned> wanted;
    for (unsigned left = 100; left != 0; left -= wanted.back()) {
      wanted.push_back(std::min<unsigned>(left, 10 + random() % 60));
      const Nanos kernel = random() % 4 == 0 ? ms(1) : ms(60 + static_cast<Nanos>(random() % 241));
      machine.add_job(percent(wanted.back()),
                      {.kernels = {kernel}, .sync_every = static_cast<int>(random() % 2)});
    }
    machine.run_for(5 * kSecond);
    const std::vector<double> shares = machine.measure(30 * kSecond);
    for (std::size_t job = 0; job < wanted.size(); ++job)
      EXPECT_NEAR(shares[job], wanted[job], 3) << "seed " << seed << ", job " << job;
  }
}

TEST_P(Patterns, TinyKernelsPayForWhatTheyRun) {
  EXPECT_NEAR(run({{percent(25), eager_step_}}).shares[0], 25, 3);
}

TEST_P(Patterns, TinyKernelsUnderTheirShareAreNotSlowed) {
  const double bare = run({{kNoLimit, eager_step_}}).mean_step;
  const Program light{.kernels = {us(50)}, .sync_every = 1, .period = ms(30)};
  EXPECT_LT(run({{percent(90), eager_step_}}).mean_step, 1.05 * bare);
  EXPECT_LT(run({{percent(90), eager_step_}, {percent(5), light}}).mean_step, 1.05 * bare);
}

TEST_P(Patterns, AHostBoundJobRunsInABusyNeighboursTurns) {
  const double bare = run({{kNoLimit, host_bound_}, {kNoLimit, batch_}}).mean_step;
  const Result result = run({{percent(25), host_bound_}, {percent(70), batch_}});
  EXPECT_LT(result.mean_step, 1.25 * bare);
  EXPECT_NEAR(result.shares[1], 70, 3);
}

TEST_P(Patterns, OneLongKernelInItsStepDoesNotCostItTheNeighboursTurn) {
  Program step = host_bound_;
  step.kernels.assign(299, us(10));
  step.kernels.push_back(ms(2));
  const double bare = run({{kNoLimit, step}, {kNoLimit, batch_}}, 8 * kSecond).mean_step;
  const Result result = run({{percent(50), step}, {percent(45), batch_}}, 8 * kSecond);
  EXPECT_LT(result.mean_step, 1.25 * bare);
  EXPECT_NEAR(result.shares[1], 45, 5);  // It pays for the context switches.
}

TEST_P(Patterns, AHostBoundJobThatNeedsOverHalfTheGpuIsNoWorseOffForItsGuarantee) {
  const Program step{.kernels = {us(100)}, .host = us(150), .sync_every = 100};
  const double bare = run({{kNoLimit, step}, {kNoLimit, batch_}}).shares[0];
  const Result result = run({{percent(60), step}, {percent(40), batch_}});
  EXPECT_GT(result.shares[0], bare - 3);
  EXPECT_NEAR(result.shares[1], 40, 3);
}

TEST_P(Patterns, AJobThatWaitsForEachKernelKeepsItsGuaranteeBesideABorrower) {
  const Program waits{.kernels = {us(200)}, .host = us(5), .sync_every = 1};
  const Result result = run({{percent(60), waits}, {kNoLimit, batch_}});
  EXPECT_NEAR(result.shares[0], 60, 5);
  EXPECT_GT(result.shares[1], 30);
}

TEST_P(Patterns, RanksTakeLittleLongerThanTheirShareExplains) {
  for (const Nanos late : {ms(0), ms(40)}) {
    const Result bare = train(kNoLimit, late);
    const double needed = bare.mean_step * bare.shares[0] / 200;
    for (const int share : {25, 50, 75}) {
      const double explained = std::max(bare.mean_step, needed * 100 / share);
      const Result result = train(percent(share), late);
      EXPECT_LT(result.mean_step, 1.25 * explained) << share << " " << late;
      EXPECT_LT(result.longest_step, 3 * explained) << share << " " << late;
      EXPECT_LT(result.shares[0] / 2, share + 3) << share << " " << late;
    }
  }
}

TEST_P(Patterns, SoDoRanksBesideBusyJobsThatHaveTheRestOfBothGpus) {
  const Result bare = train(kNoLimit, ms(40));
  for (const int share : {25, 50, 75}) {
    const double explained = bare.mean_step * bare.shares[0] / 2 / share;
    const Result result = train(percent(share), ms(40), 1, percent(100 - share));
    EXPECT_LT(result.mean_step, 1.25 * explained) << share;
    EXPECT_LT(result.longest_step, 3 * explained) << share;
    EXPECT_NEAR(result.shares[1], 100 - share, 3) << share;
  }
}

TEST_P(Patterns, SoDoRanksOnOneGpu) {
  const double explained = 2 * train(kNoLimit, ms(40), 0).mean_step;
  const Result result = train(percent(50), ms(40), 0);
  EXPECT_LT(result.mean_step, 1.25 * explained);
  EXPECT_LT(result.longest_step, 3 * explained);
  EXPECT_NEAR(result.shares[0], 50, 3);
}

TEST_P(Patterns, AServerIsPromptBesideABatchJobThatTakesTheRest) {
  const double alone = run({{kNoLimit, server_}}).median_step;
  const Result result = run({{burst(50), server_}, {burst(50), batch_}}, 8 * kSecond);
  EXPECT_LT(result.median_step, 1.2 * alone);
  EXPECT_GT(result.shares[1], 77.5);
}

TEST_P(Patterns, AServerOfHigherPriorityIsPromptWithNoGuarantee) {
  const double alone = run({{kNoLimit, server_}}).median_step;
  for (const auto& [server, batch] : {std::pair(1, -1), std::pair(1, 0), std::pair(0, -1)}) {
    const Result result =
        run({{{.priority = server}, server_}, {{.priority = batch}, batch_}}, 4 * kSecond);
    EXPECT_LT(result.median_step, 1.2 * alone) << server << " beside " << batch;
    EXPECT_GT(result.shares[1], 77.5) << server << " beside " << batch;
  }
}

TEST_P(Patterns, AHighPriorityTakesTheSpareTimeAndNoGuarantee) {
  const Result result = run({{{.priority = 1}, batch_},
                             {{.compute = 3000, .burst = true, .priority = -1}, batch_},
                             {kNoLimit, batch_}});
  EXPECT_GT(result.shares[0], 64);
  EXPECT_NEAR(result.shares[1], 30, 1.5);
  EXPECT_LT(result.shares[2], 3);
}

TEST_P(Patterns, RestsStayOutOfAProgramsOwnTimings) {
  Program tuner{.kernels = {us(300)}, .sync_every = 10};
  EXPECT_GT(run({{percent(25), tuner}}).longest_step, ms(30));
  tuner.is_timed = true;
  const Result result = run({{percent(25), tuner}, {percent(70), batch_}});
  EXPECT_LT(result.longest_step, ms(9));
  EXPECT_NEAR(result.shares[0], 25, 3);
}

// No job gets more than its share. One that could keep the GPU busy gets all of it. One with gaps
// pays for those in its turns, and so does one with ranks, for the time that one waits for the
// other.
TEST_P(Patterns, AnyMixOfLengthsGapsRanksAndSharesHolds) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](unsigned bound) { return static_cast<int>(random() % bound); };
    Machine machine(seed, GetParam());
    std::deque<Collective> collectives;
    std::vector<std::pair<int, double>> bounds;
    std::string mix = "seed " + std::to_string(seed);
    for (int left = 95; left >= 10; left -= bounds.back().first) {
      const int share = std::min(left, 10 + below(50));
      const Nanos kernel = us(20) << below(13);
      Program program{
          .kernels = {kernel},
          .host = below(2) == 0 ? 0 : std::min(kernel, us(200)) * below(30) / 10,
          .sync_every = static_cast<int>(std::max<Nanos>(1, ms(10 + below(90)) / kernel))};
      const double appetite = 100.0 * static_cast<double>(kernel) /
                              static_cast<double>(std::max(kernel, program.host + us(4)));
      const bool has_ranks = below(4) == 0;
      Job& job = machine.add_job(percent(share));
      if (has_ranks) {
        program.collective = &collectives.emplace_back();
        program.collective_every = std::max(1, program.sync_every / 3);
        program.gpu = 1;
        machine.start(job, program);
        program.gpu = 0;
      }
      machine.start(job, program);
      const double wanted = std::min<double>(share, appetite * 0.8);
      bounds.emplace_back(share,
                          has_ranks ? wanted / 5 : wanted * (program.host > 0 ? 0.75 : 1) - 3);
      mix += "; " + std::to_string(share) + "% of " + std::to_string(kernel / 1000) + " us after " +
             std::to_string(program.host / 1000) + (has_ranks ? " in ranks" : "");
    }
    machine.run_for(kSecond);
    const std::vector<double> shares = machine.measure(5 * kSecond, 0);
    for (std::size_t job = 0; job < bounds.size(); ++job) {
      EXPECT_LT(shares[job], bounds[job].first + 3) << mix << ": job " << job;
      EXPECT_GT(shares[job], bounds[job].second) << mix << ": job " << job;
    }
  }
}

}  // namespace
}  // namespace gpuslice::quota::pace::model
