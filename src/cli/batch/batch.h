// Runs a batch's lines in their order, as many at once as fit.
#pragma once

#include "cli/batch/task.h"

namespace gpuslice::cli {

struct BatchOptions {
  Demand demand;
  std::string file;
  std::optional<std::string> logs;
  std::optional<Bytes> most_to_retry_with;
  std::size_t jobs = SIZE_MAX;
  bool resumes = false;
  bool json = false;
};

struct BatchResult {
  std::string summary;
  int status = 0;  // to exit with, or the negative of the signal that interrupted it
};

// Runs `lines`, and then whatever else `input` gives. It returns when no child is left, with the
// signals that interrupt it still blocked. Throws, having run nothing, if the first is refused.
BatchResult run_lines(const BatchOptions& options, BatchInput& input, std::vector<BatchLine> lines,
                      BatchSetting& setting);

}  // namespace gpuslice::cli
