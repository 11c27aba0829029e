// A log for rounds, which find the same things again and again. Not for several threads.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace gpuslice::kubernetes {

class Reporter {
 public:
  // Logs what has become of `subject`, unless that is what was last logged. Empty means well.
  void report(const std::string& subject, const std::string& state) {
    if (std::exchange(reported_[subject], state) != state) {
      log("{}: {}", subject, state.empty() ? "working again" : state);
    }
    if (state.empty()) reported_.erase(subject);
  }

  template <typename Work>
  void attempt(const std::string& subject, Work work) {
    try {
      work();
      report(subject, "");
    } catch (const Error& error) {
      report(subject, error.what());
    }
  }

 private:
  std::map<std::string, std::string> reported_;
};

}  // namespace gpuslice::kubernetes
