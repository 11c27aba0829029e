// One line of a batch, from the queue to its exit status.
#pragma once

#include <csignal>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/fd.h"
#include "cli/batch/file.h"
#include "client/client.h"

namespace gpuslice::cli {

// What the lines of one batch have in common.
struct BatchSetting {
  Demand demand;
  std::string name;  // A line's slice is NAME.LINE.
  std::string log_directory;
  // Chosen once. While the system agent is away, a new Client would start one of the user's own.
  Client agent = Client();
  sigset_t signal_mask{};  // for the commands
};

// A child process that does what `gpuslice run --wait` does: it queues, and then becomes the
// command. It has a session of its own, so that Ctrl-C reaches only the batch, which can then stop
// it without harm to its neighbours. The caller has one thread, and reaps all children.
class Task {
 public:
  enum class State : char {
    kIdle,       // not asked for yet, or withdrawn
    kAsking,     // the agent has yet to answer, or has gone away
    kPostponed,  // by something that may pass: it is to be started again
    kQueued,
    kRunning,
    kExited,
    kStopped,  // by us
    kRefused,
  };

  Task(BatchLine line, const BatchSetting& setting) : line_(std::move(line)), setting_(&setting) {}

  void start();
  // Readable when hear() has news. Negative once there can be no more.
  int news() const { return news_.get(); }
  void hear();
  // Takes the wait status of any child, and ignores it unless the child is this task's. True if
  // the command has ended with that.
  bool reaped(pid_t pid, int status);
  void take_usage(const std::vector<SliceStatus>& slices);

  // Leaves the queue, or has the agent stop the job. It blocks only if no process can be
  // started to wait for the agent.
  void stop();
  void kill();
  // When keep_time() next has something to do.
  Deadline due() const { return due_; }
  void keep_time();
  // Whether it is postponed, and has paused for long enough.
  bool wants_to_start() const { return state_ == State::kPostponed && pid_ == 0 && may_retry_; }
  bool has_children() const { return pid_ != 0 || stopper_ != 0; }

  State state() const { return state_; }
  std::size_t number() const { return line_.number; }
  std::string slice_name() const;
  std::string summary() const;  // of the command, as one printable line
  std::string log() const;
  const std::string& reason() const { return reason_; }  // why it is not running, if that is known
  bool succeeded() const { return state_ == State::kExited && status_ == 0; }
  std::string outcome() const;  // "ok", "exit 3", "SIGSEGV"

  struct Usage {
    Bytes peak = 0;  // on any one GPU
    Bytes limit = 0;
    std::int64_t refusals = 0;
  };
  // These are known once it has run.
  std::optional<Milliseconds> time() const { return time_; }
  const std::optional<Usage>& usage() const { return usage_; }

 private:
  [[noreturn]] void become_command(int news, pid_t batch) const noexcept;
  void enter(State state, std::string reason);
  void terminate();
  void finish(int status);

  BatchLine line_;
  const BatchSetting* setting_;
  State state_ = State::kIdle;
  pid_t pid_ = 0;      // until it is reaped, so it is always ours to signal
  pid_t stopper_ = 0;  // the child that waits for the agent to stop the job
  bool stopping_ = false;
  bool may_retry_ = false;
  Deadline due_ = Deadline::never();
  Fd news_;
  std::string reason_;
  int status_ = 0;
  Clock::time_point started_;
  std::optional<Milliseconds> time_;
  std::optional<Usage> usage_;
};

}  // namespace gpuslice::cli
