// The agent's log, with the test's own remarks among its lines. The rig has its own log_line(),
// which writes here and not to stderr.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "agent/loop.h"

namespace gpuslice::rig {

// There is one at a time. If its test has failed, it prints its last lines as it goes.
class Transcript {
 public:
  explicit Transcript(const Loop& loop);
  ~Transcript();

  void add(std::string_view line);
  int count(std::string_view text) const;  // the lines that have it

 private:
  const Loop& loop_;
  const Moment began_ = loop_.now();
  mutable std::mutex mutex_;
  std::vector<std::string> lines_;
};

}  // namespace gpuslice::rig
