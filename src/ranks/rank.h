// One process's share in the MPS daemon of its job.
//
// Ranks are equals. Each works out its job's pipe directory by itself (origin.h), signs that
// directory's roster (roster.h) and takes its turn under the roster's lock: the first starts the
// daemon, and the others check it. A watcher (watcher.h) signs out a rank that dies.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "ranks/roster.h"

namespace gpuslice::ranks {

// Whatever is empty or zero takes its default. include/gpuslice.h says what each means.
struct Options {
  std::string name;
  double thread_percentage = 0;
  std::vector<std::string> gpus;
  std::string pipe_directory;
  std::string log_directory;
};

// Throws unless this process could use MPS on these GPUs. It starts neither CUDA nor a daemon.
void check_available(const std::vector<std::string>& gpus);

class Rank {
 public:
  // Returns once the daemon answers with these settings. It leaves the environment alone.
  explicit Rank(const Options& options);

  // NAME=value, for this process to set before it starts CUDA.
  const std::vector<std::string>& variables() const { return variables_; }

  // A process that has started CUDA is the daemon's client until it exits, and stopping the daemon
  // under it would break or hang it. So it stays a member until then. In a forked child this does
  // nothing. A Rank that is destroyed without it is a member until its process ends.
  void leave();

 private:
  std::vector<std::string> variables_;
  Membership membership_ = Membership::next();
  std::optional<Roster> roster_;  // nothing inside a slice
  Fd watcher_;
};

}  // namespace gpuslice::ranks
