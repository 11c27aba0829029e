// The checks that time busy jobs.
#include <sched.h>

#include <cmath>
#include <cstdlib>
#include <list>

#include "base/text.h"
#include "selftest/checks.h"
#include "selftest/load.h"

namespace gpuslice::selftest {
namespace {

// How far a measured share may be above its grant, and the part of its grant that it must reach.
constexpr double kMostExcess = 0.05;
constexpr double kLeastPart = 0.8;
constexpr int kMostTries = 3;

bool cpus_are_overloaded() {
  cpu_set_t cpus;
  double load = 0;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 && getloadavg(&load, 1) == 1 &&
         load > CPU_COUNT(&cpus);
}

// By least squares, since any one sample may have been taken late. Nothing if there are too few.
std::optional<double> slope(std::vector<Load::Sample> samples, double from, double to) {
  std::erase_if(samples, [&](const Load::Sample& at) { return at.time < from || at.time > to; });
  if (samples.size() < 4) return std::nullopt;
  double mean = 0;
  for (const Load::Sample& sample : samples) mean += sample.time / double(samples.size());
  double covariance = 0;
  double variance = 0;
  for (const auto& [time, kernels] : samples) {
    covariance += (time - mean) * kernels;
    variance += (time - mean) * (time - mean);
  }
  return covariance / variance;
}

}  // namespace

std::vector<Examination::Achievement> Examination::race(const std::vector<Demand>& demands,
                                                        const std::string& arguments) {
  // Jobs take their time to start, and longer runs are needed where they differ much in that.
  for (Milliseconds duration = duration_; duration < 4 * duration_ + 10s; duration *= 2) {
    std::list<Load> jobs;
    for (const Demand& wanted : demands) {
      jobs.emplace_back(wanted,
                        fmt::format("{} --duration {}ms --progress", arguments, duration.count()),
                        finding_.programs);
    }
    std::vector<Load::Output> outputs;
    double from = 0;
    double to = HUGE_VAL;
    for (Load& job : jobs) {
      const auto& samples = outputs.emplace_back(job.wait_for_success(duration)).samples;
      from = std::max(from, samples.empty() ? HUGE_VAL : samples.front().time);
      to = std::min(to, samples.empty() ? 0 : samples.back().time);
    }
    if (std::chrono::duration<double>(to - from) < duration_ / 2) continue;
    from += (to - from) / 10;  // while the newest settles in
    std::vector<Achievement> achieved;
    for (const Load::Output& output : outputs) {
      if (const auto rate = slope(output.samples, from, to)) {
        achieved.push_back({*rate, output.sms});
      }
    }
    if (achieved.size() == demands.size()) return achieved;
  }
  throw Error(Code::kTimeout, "the jobs never made progress at the same time");
}

template <typename Measurement>
void Examination::measure(Measurement measurement) {
  Result result = measurement();
  for (int tries = 1; result != Result::kGood && tries < kMostTries; ++tries) {
    finding_.earlier_tries.push_back(finding_.detail);
    result = measurement();
  }
  conclude(result == Result::kGood, finding_.detail);
  if (result != Result::kBadUnlessBusy) return;
  if (has_company()) throw Skipped{finding_.detail + ", but other programs are on the GPU"};
  if (cpus_are_overloaded()) throw Skipped{finding_.detail + ", but the CPUs are overloaded"};
}

void Examination::check_time_shares() {
  constexpr double kKernelSeconds = 0.005;
  measure([&] {
    const auto achieved = race({demand(Mode::kIsolated, kRoomForAContext, kShares[0]),
                                demand(Mode::kIsolated, kRoomForAContext, kShares[1])},
                               fmt::format("--kernel-time {}s", kKernelSeconds));
    Result result = Result::kGood;
    std::vector<std::string> shares;
    for (std::size_t i = 0; i < achieved.size(); ++i) {
      const double granted = kShares[i] / 100.0;
      const double share = achieved[i].kernels_a_second * kKernelSeconds;
      finding_.figures[fmt::format("share_of_{}", kShares[i])] = share;
      shares.push_back(fmt::format("{:.0f}%", 100 * share));
      if (share > granted + kMostExcess) result = Result::kBad;
      if (share < granted * kLeastPart && result == Result::kGood) result = Result::kBadUnlessBusy;
    }
    finding_.detail = fmt::format("jobs granted {}% and {}% of the time got {}", kShares[0],
                                  kShares[1], join(shares, " and "));
    return result;
  });
}

// A kernel of many more blocks than fit on the GPU at once runs as fast as it has SMs.
void Examination::check_sm_shares() {
  constexpr int kBlocksForEachSm = 96;  // a multiple of the 16, 24 or 32 that an SM holds
  require_mps();
  const Demand unlimited = demand(Mode::kOverlap, kRoomForAContext);
  const int all_sms = Load(unlimited, "--kernels 0", finding_.programs).wait_for_success(0s).sms;
  const std::string wide = fmt::format("--kernel-time 2ms --blocks {}", kBlocksForEachSm * all_sms);
  measure([&] {
    const double whole = race({unlimited}, wide)[0].kernels_a_second;
    const auto achieved = race({demand(Mode::kOverlap, kRoomForAContext, kShares[0]),
                                demand(Mode::kOverlap, kRoomForAContext, kShares[1])},
                               wide);
    Result result = Result::kGood;
    std::vector<std::string> shares;
    for (std::size_t i = 0; i < achieved.size(); ++i) {
      // MPS hands out SMs in pairs.
      const int sms = achieved[i].sms;
      if (std::abs(sms - all_sms * kShares[i] / 100.0) > 2) {
        throw Error(Code::kMps,
                    fmt::format("a job granted {}% of {} SMs has {}", kShares[i], all_sms, sms));
      }
      const double granted = double(sms) / all_sms;
      const double share = achieved[i].kernels_a_second / whole;
      finding_.figures[fmt::format("share_of_{}", kShares[i])] = share;
      shares.push_back(fmt::format("{:.0f}%", 100 * share));
      // Other work can make it too high as well, by slowing the job that ran alone.
      if (share > granted + kMostExcess || share < granted * kLeastPart) {
        result = Result::kBadUnlessBusy;
      }
    }
    finding_.detail = fmt::format("jobs granted {}% and {}% of {} SMs ran at {} of full speed",
                                  kShares[0], kShares[1], all_sms, join(shares, " and "));
    return result;
  });
}

// Each job fills one SM, so this is the most that overlap can gain with four.
void Examination::check_throughput() {
  constexpr int kJobs = 4;
  constexpr double kLeastGain = 1.5;
  require_mps();
  const auto total = [&](Mode mode) {
    double sum = 0;
    for (const Achievement& job :
         race(std::vector(kJobs, demand(mode, kRoomForAContext)), "--kernel-time 1ms")) {
      sum += job.kernels_a_second;
    }
    return finding_.figures[fmt::format("kernels_a_second_{}", name_of(mode))] = sum;
  };
  measure([&] {
    const double overlapped = total(Mode::kOverlap);
    const double in_turns = total(Mode::kIsolated);
    const double gain = finding_.figures["gain"] = overlapped / in_turns;
    finding_.detail = fmt::format(
        "four small jobs ran {:.0f} kernels/s overlapped, {:.0f} taking turns: {:.1f} times",
        overlapped, in_turns, gain);
    if (gain >= kLeastGain) return Result::kGood;
    return has_company() ? Result::kBadUnlessBusy : Result::kBad;
  });
}

}  // namespace gpuslice::selftest
