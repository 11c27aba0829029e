// The self-test's checks. Each judges by what real processes in real slices see and achieve, and
// never by what gpuslice says that it has arranged.
#pragma once

#include <span>

#include "selftest/report.h"

namespace gpuslice::selftest {

class Examination;

struct Check {
  std::string_view name;
  std::string_view claim;
  void (Examination::*run)();
  bool is_opt_in = false;  // A machine that lacks the feature is sound all the same.
};

// In the order in which to run them.
std::span<const Check> all_checks();

// The checks on one GPU.
class Examination {
 public:
  // A measurement lasts for `duration`.
  Examination(GpuStatus gpu, Milliseconds duration)
      : report_{std::move(gpu)}, duration_(duration) {}

  // Throws only Interrupted.
  const Finding& run(const Check& check);
  const GpuReport& report() const { return report_; }

 private:
  friend std::span<const Check> all_checks();

  static constexpr Bytes kRoomForAContext = kGiB;  // The largest GPUs' take some 700 MiB.
  static constexpr int kShares[] = {25, 50};

  // The check cannot be made here and now.
  struct Skipped {
    std::string reason;
  };

  void check_cap();
  void check_driver_cap();
  void check_view();
  void check_suspend();
  void check_mps();
  void check_sm_shares();
  void check_time_shares();
  void check_throughput();
  void check_stop();

  Demand demand(Mode mode, Bytes memory, int percent = 0) const;
  void conclude(bool passed, std::string detail);
  void require_mps() const;
  bool has_company(std::optional<Mode> mode = std::nullopt) const;

  // In measurements.cc, with the checks of shares and throughput.
  // Runs busy jobs at once, and gives what each achieved while all were running.
  struct Achievement {
    double kernels_a_second;
    int sms;
  };
  std::vector<Achievement> race(const std::vector<Demand>& demands, const std::string& arguments);
  // Other work, on the GPU or the CPUs, can spoil a measurement, so a bad one is made again.
  enum class Result { kGood, kBad, kBadUnlessBusy };
  template <typename Measurement>
  void measure(Measurement measurement);

  GpuReport report_;
  Milliseconds duration_;
  Finding finding_;
  bool mps_is_broken_ = false;
};

// For the check "view": one line for each GPU that NVML shows this process.
std::string describe_nvml_view();

}  // namespace gpuslice::selftest
