// gpuslice-load, running in a slice of its own.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/cold_start.h"
#include "base/spawn.h"
#include "selftest/report.h"

namespace gpuslice::selftest {

// Thrown by the next wait after SIGINT, SIGTERM or SIGHUP, so that destructors end the jobs.
struct Interrupted {
  int signal;
};
void catch_interrupts();
void throw_if_interrupted();

// The caller has one thread. Waits have deadlines, and throw an Error that quotes the job.
class Load {
 public:
  struct Sample {
    double time;  // seconds, by Clock
    double kernels;
  };
  // What it has printed so far.
  struct Output {
    int sms = 0;
    Bytes memory_free = 0;  // rounded down to three figures or so, as is the total
    Bytes memory_total = 0;
    std::vector<Sample> samples;
    std::string words;  // everything but the samples
  };

  // Returns once it has its slice, or throws the agent's refusal. Every program that is run ends
  // up in `record`.
  enum class Library { kPreloaded, kDropped };
  Load(const Demand& demand, const std::string& arguments, std::vector<Transcript>& record,
       Library library = Library::kPreloaded);
  Load(const Load&) = delete;
  ~Load();  // Ends it, through the agent, if it is still running.

  const Slice& slice() const { return slice_; }
  pid_t pid() const { return pid_; }
  Output output() const;

  // Throws if the job ends first. `what` completes "it did not ...".
  Output wait_until(const std::function<bool(const Output&)>& condition, std::string_view what,
                    Milliseconds timeout = kTimeout);
  Output wait_for_success(Milliseconds duration);
  // As `gpuslice stop` does.
  void stop();

  // Runs one of gpuslice's programs as a second process of the job.
  Outcome run_beside(const std::string& program, const std::string& arguments) const;

 private:
  static constexpr Milliseconds kTimeout = kColdStart;

  bool has_ended();
  [[noreturn]] void fail(std::string_view what) const;

  std::vector<Transcript>& record_;
  std::string description_;
  Fd output_;
  Slice slice_;
  pid_t pid_ = 0;
  std::optional<int> status_;
  bool stopped_ = false;
};

}  // namespace gpuslice::selftest
