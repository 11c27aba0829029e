#pragma once

#include <string>
#include <vector>

#include "base/deadline.h"

namespace gpuslice::cli {

// The whole of the terminal on stdout, for as long as this lives; there is one at a time. The
// terminal is given back as it was found, also when a signal ends or suspends the process.
class Screen {
 public:
  enum class Event {
    kTimeout,
    kRedraw,  // resized, resumed, or a key that means nothing
    kQuit,
    kUp,
    kDown,
    kPageUp,
    kPageDown,
    kHome,
    kEnd,
  };

  Screen();
  Screen(const Screen&) = delete;
  ~Screen();

  // The lines must fit.
  void show(const std::vector<std::string>& lines) const;
  Event wait(Deadline deadline);

 private:
  std::string typed_;  // and not yet made into events
};

}  // namespace gpuslice::cli
