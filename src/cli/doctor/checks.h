// The checks of `gpuslice doctor`. They start no agent or daemon, and take no GPU memory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "protocol/status.h"

namespace gpuslice::cli {

// Prints each finding as it is made, so that a check that is slow hides nothing before it.
class Findings {
 public:
  // What the findings that follow are about.
  void begin(std::string topic) { topic_ = std::move(topic); }
  void ok(const std::string& text) const { print("ok", text, {}); }
  // Jobs run, but not as well as they could.
  void warning(const std::string& text, const std::string& fix) const;
  // Some jobs cannot run, or run without their limits.
  void problem(const std::string& text, const std::string& fix);
  // A line that the fix of the last finding calls for.
  void line_to_add(const std::string& line) const;

  bool any_problem() const { return any_problem_; }

 private:
  void print(const char* level, const std::string& text, const std::string& fix) const;

  std::string topic_;
  bool any_problem_ = false;
};

// Returns the GPUs that the driver has, with their identities alone filled in.
std::vector<GpuStatus> check_machine(Findings& findings);
void check_slurm(Findings& findings, const std::vector<GpuStatus>& gpus);

}  // namespace gpuslice::cli
