// Where a batch keeps its lines' logs, and its record.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "cli/batch/file.h"

namespace gpuslice::cli {

// Removed again if it is ours and stays empty.
class LogDirectory {
 public:
  // Unless the user names one, it is new, so that an earlier run's logs are kept.
  LogDirectory(const std::optional<std::string>& given, const std::string& stem);
  LogDirectory(const LogDirectory&) = delete;
  ~LogDirectory();

  const std::string& path() const { return path_; }

 private:
  void make_parents();
  [[noreturn]] void fail() const;

  std::string path_;
  bool is_new_ = false;
};

// Of the directories that LogDirectory has made for this stem, the one that was last written to.
// Every pipe has the same stem, so those that know of `lines` come before the rest.
std::optional<std::string> latest_logs(const std::string& stem, std::span<const BatchLine> lines);

}  // namespace gpuslice::cli
