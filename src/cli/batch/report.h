// What `gpuslice batch` shows: progress on stderr, and a summary on stdout.
#pragma once

#include <deque>
#include <string>

#include "cli/batch/task.h"

namespace gpuslice::cli {

// A bar on a terminal, and otherwise a line for each command that ends. It never throws for
// output that cannot be written, since jobs are running.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  ~Progress() { erase(); }

  // So many lines are to be run, and `more_may_come`.
  void expect(std::size_t total, bool more_may_come);
  void say(const std::string& message);
  // Says that the batch waits for `trouble`, unless that is empty or is what it was last time.
  void mention(const std::string& trouble);
  void count(const Task& ended);
  // `waiting_for` is why nothing is running, if that is so. Returns when it should next be called.
  Deadline draw(std::size_t running, const std::string& waiting_for);

  Milliseconds elapsed() const;

 private:
  void erase();
  std::string tally() const;

  std::size_t total_ = 0;
  bool more_may_come_ = false;
  std::size_t ended_ = 0;
  std::size_t failed_ = 0;
  Clock::time_point began_ = Clock::now();
  std::optional<Deadline> mention_wait_;
  std::string trouble_;
  bool drawn_ = false;
};

using Tasks = std::deque<Task>;

std::string summarize_batch(const Tasks& tasks, Milliseconds elapsed,
                            const std::string& log_directory);
std::string batch_as_json(const Tasks& tasks, Milliseconds elapsed);

}  // namespace gpuslice::cli
