// What `gpuslice batch` shows: progress on stderr, and a summary on stdout.
#pragma once

#include <span>
#include <string>

#include "cli/batch/task.h"

namespace gpuslice::cli {

// A bar on a terminal, and otherwise a line for each command that ends. It never throws for
// output that cannot be written, since jobs are running.
class Progress {
 public:
  explicit Progress(std::size_t total) : total_(total) {}
  Progress(const Progress&) = delete;
  ~Progress() { erase(); }

  void say(const std::string& message);
  // Says that the batch waits for `trouble`, unless that is empty or is what it was last time.
  void mention(const std::string& trouble);
  void count(const Task& ended);
  // `waiting_for` is why nothing is running, if that is so. Returns when it should next be called.
  Deadline draw(std::size_t running, const std::string& waiting_for);

  Milliseconds elapsed() const;

 private:
  void erase();

  std::size_t total_;
  std::size_t ended_ = 0;
  std::size_t failed_ = 0;
  Clock::time_point began_ = Clock::now();
  std::optional<Deadline> mention_wait_;
  std::string trouble_;
  bool drawn_ = false;
};

std::string summarize_batch(std::span<const Task> tasks, Milliseconds elapsed,
                            const std::string& log_directory);

}  // namespace gpuslice::cli
