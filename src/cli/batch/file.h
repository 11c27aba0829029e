// The file that `gpuslice batch` runs.
#pragma once

#include <string>
#include <vector>

namespace gpuslice::cli {

struct BatchLine {
  std::size_t number = 0;  // of its first line, as an editor counts
  std::string command;     // for the shell; continued lines keep their backslash and newline
};

// Reads `path`, or standard input for "-". Throws an Error that names the line if the file is not
// text, has no commands, or would not do what its writer meant.
std::vector<BatchLine> read_batch_file(const std::string& path);

}  // namespace gpuslice::cli
