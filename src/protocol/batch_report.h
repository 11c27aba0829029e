// What `gpuslice batch --json` prints: add, but never rename.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/units.h"

namespace gpuslice {

struct BatchReport {
  struct Line {
    std::size_t line = 0;
    std::string command;
    std::string status;  // succeeded, failed, stopped, not_run or succeeded_earlier
    std::optional<int> exit_status;
    std::optional<std::string> reason;  // why it was not run
    int attempts = 0;
    // Of the last attempt, and as in GrantStatus.
    std::optional<double> seconds;
    std::optional<Bytes> memory_limit;
    std::optional<Bytes> memory_peak;
    std::optional<std::int64_t> refusals;
    std::optional<Bytes> memory_refused;
    std::optional<Bytes> memory_needed;
    std::optional<std::string> log;
  };

  double seconds = 0;
  std::vector<Line> lines;
};

}  // namespace gpuslice
