// The file that `gpuslice batch` runs.
#pragma once

#include <string>
#include <vector>

#include "base/fd.h"

namespace gpuslice::cli {

struct BatchLine {
  std::size_t number = 0;  // of its first line, as an editor counts
  std::string command;     // for the shell; continued lines keep their backslash and newline
};

// Its methods throw an Error that names the line if the input is not text, has no commands, or
// would not do what its writer meant.
class BatchInput {
 public:
  explicit BatchInput(const std::string& path);  // "-" is standard input

  // All of a file. Of a pipe, the first command, and those that follow it at once.
  std::vector<BatchLine> read_start();
  // Readable when read_more() will not block. Negative once there can be no more.
  int more() const { return file_.get(); }
  // If it throws, `lines` has gained those before the fault, and there are no more.
  void read_more(std::vector<BatchLine>& lines);

 private:
  void take(std::string_view text, std::vector<BatchLine>& lines);

  std::string name_;
  Fd file_;
  bool is_a_stream_ = false;
  std::size_t bytes_read_ = 0;
  std::string unended_;  // what has come since the last newline
  std::size_t lines_read_ = 0;
  BatchLine continued_;  // The next line belongs to it, unless it is empty.
};

}  // namespace gpuslice::cli
