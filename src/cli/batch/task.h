// One line of a batch, from the queue to its exit status.
#pragma once

#include <csignal>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/fd.h"
#include "cli/batch/file.h"
#include "cli/batch/record.h"
#include "client/client.h"

namespace gpuslice::cli {

// What the lines of one batch have in common.
struct BatchSetting {
  Demand demand;
  std::string name;  // A line's slice is NAME.LINE, and then NAME.LINE.ATTEMPT.
  std::string log_directory;
  bool keeps_old_logs = false;  // Lines may have had other numbers when those were written.
  BatchRecord* record = nullptr;
  // Chosen once. While the system agent is away, a new Client would start one of the user's own.
  Client agent = Client();
  sigset_t signal_mask{};  // for the commands
};

// A child process that does what `gpuslice run --wait` does: it queues, and then becomes the
// command. It has a session of its own, so that Ctrl-C reaches only the batch, which can then stop
// it without harm to its neighbours. The caller has one thread.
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
    kSucceededEarlier,
    kLeftRunning,  // by an earlier batch, for all that is known
  };

  Task(BatchLine line, const BatchSetting& setting);

  void start();
  // Readable when hear() has news. Negative once there can be no more.
  int news() const { return news_.get(); }
  void hear();
  // True if the command has just ended. Its process stays until reap(), since before Linux 6.15 the
  // agent cannot learn its exit status after that.
  bool notice_end();
  void reap();
  void take_usage(const std::vector<SliceStatus>& slices);
  // For one that was left running: goes by what the agent knows of it.
  void look_for_it(const std::vector<SliceStatus>& slices);

  // It failed after a refused allocation, and not because somebody stopped it.
  bool ran_out_of_memory() const;
  // Postpones it, to be run again with more memory and up to `most`, unless that cannot be enough.
  bool retry_with_more(Bytes most);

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
  const std::string& command() const { return line_.command; }
  std::string slice_name() const { return slice_name_; }
  std::string summary() const;  // of the command, as one printable line
  std::string log() const;
  const std::string& reason() const { return reason_; }  // why it is not running, if that is known
  bool succeeded() const { return state_ == State::kExited && status_ == 0; }
  std::string outcome() const;  // "ok", "exit 3", "SIGSEGV"
  std::optional<int> exit_status() const;
  int attempts() const { return attempts_; }  // that have started
  Bytes memory_to_retry_with() const { return retry_ ? retry_->memory : 0; }
  // Whether its own CUDA_VISIBLE_DEVICES=N names a GPU that its slice will not have.
  bool pins_a_missing_gpu() const;

  struct Usage {
    Bytes peak = 0;  // on any one GPU
    Bytes limit = 0;
    std::int64_t refusals = 0;
    Bytes refused = 0;  // these two as in GrantStatus, or 0
    Bytes needed = 0;
  };
  // These are known once it has run, and are of its last attempt.
  std::optional<Milliseconds> time() const { return time_; }
  const std::optional<Usage>& usage() const { return usage_; }

 private:
  struct Retry {
    Bytes memory = 0;
    Bytes least = 0;
    bool is_last = false;  // More than this has been refused.
  };

  Demand demand() const;
  Fd open_log() const;
  const SliceStatus* newest_slice_in(const std::vector<SliceStatus>& slices) const;
  void start_again();
  void settle_for_less();
  [[noreturn]] void become_command(int news, pid_t batch) const noexcept;
  void enter(State state, std::string reason);
  void terminate();
  void finish(int status);

  BatchLine line_;
  const BatchSetting* setting_;
  BatchRecord::Key key_;
  std::string slice_name_;
  int attempts_ = 0;
  std::optional<Retry> retry_;
  State state_ = State::kIdle;
  pid_t pid_ = 0;  // until it has ended, so it is always ours to signal
  pid_t unreaped_ = 0;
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
