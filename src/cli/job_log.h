// The output of a detached job. It is a directory, which is locked while more may come, and which
// holds the newest output and the part before that.
#pragma once

#include <string>

#include "base/fd.h"
#include "base/units.h"

namespace gpuslice::cli {

class JobLog {
 public:
  static constexpr Bytes kPartSize = 8 * kMiB;
  static constexpr std::size_t kMostEnded = 50;  // of one user's logs

  // It has no name yet, since the agent may be the one to choose that.
  JobLog();

  // Replaces the log of an earlier job of that name. Any process that has this object may call it.
  void name(const std::string& job) const;
  void discard_if_unnamed() const;

  // What cannot be written is lost, since the job must neither wait nor fail for that.
  void append(std::string_view text) noexcept;

 private:
  void begin_part() noexcept;

  std::string draft_;
  Fd directory_;
  Fd part_;
  Bytes size_ = 0;
};

}  // namespace gpuslice::cli
