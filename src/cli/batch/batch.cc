#include "cli/batch/batch.h"

#include <sys/signalfd.h>

#include <new>

#include "base/text.h"
#include "cli/batch/report.h"
#include "cli/exit_status.h"
#include "policy/selection.h"

namespace gpuslice::cli {
namespace {

using State = Task::State;

constexpr int kInterrupts[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};

// Blocks the signals that the batch acts on, and SIGPIPE, and gives the mask that there was.
Fd take_signals(sigset_t& before) {
  sigset_t taken;
  sigemptyset(&taken);
  for (const int number : kInterrupts) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&taken, number);  // as under nohup
  }
  signal(SIGCHLD, SIG_DFL);  // Ignored, it would discard exit statuses.
  sigaddset(&taken, SIGCHLD);
  Fd signals(signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals) throw_errno("watch", "signals");
  sigaddset(&taken, SIGPIPE);
  sigprocmask(SIG_BLOCK, &taken, &before);
  return signals;
}

// An exception would end the batch, and kill its running jobs. So an allocation that fails is tried
// again after a pause, unless somebody is trying to interrupt the batch.
void wait_for_memory() {
  sigset_t pending;
  sigpending(&pending);
  if (std::ranges::any_of(kInterrupts,
                          [&](int number) { return sigismember(&pending, number) == 1; })) {
    throw std::bad_alloc();
  }
  poll(nullptr, 0, 100);
}

class Batch {
 public:
  Batch(const BatchOptions& options, BatchInput& input, std::vector<BatchLine> lines,
        BatchSetting& setting)
      : options_(options),
        input_(input),
        setting_(setting),
        signals_(take_signals(setting.signal_mask)) {
    add(std::move(lines));
  }
  Batch(const Batch&) = delete;
  ~Batch() {
    for (Task* task : active_) task->kill();
  }

  void run() {
    for (;;) {
      retire_ended();
      if (!left_running_.empty() && look_again_.passed()) look_for_those_left_running();
      if (Task* task = next_to_start()) {
        task->start();
      } else if (active_.empty() &&
                 (has_given_up() || (left_running_.empty() && input_.more() < 0))) {
        return;
      } else {
        wait_for_news();
      }
    }
  }

  bool has_succeeded() const {
    return !has_bad_line_ && std::ranges::all_of(tasks_, [](const Task& task) {
      return task.succeeded() || task.state() == State::kSucceededEarlier;
    });
  }
  const Tasks& tasks() const { return tasks_; }
  Milliseconds elapsed() const { return progress_.elapsed(); }
  int interruption() const { return interruption_; }

 private:
  // Enough to take this user's turns when several slices end together, and few enough that a file
  // of any length is no burden on the queue.
  static constexpr std::size_t kMostQueued = 4;
  // Every line asks for the same, so refusals in a row mean that the rest would be refused too.
  static constexpr int kMostRefusalsInARow = 3;
  // Beyond so many lines that wait their turn, a pipe's writer waits too.
  static constexpr std::size_t kMostReadAhead = 10'000;

  std::size_t count(State state) const { return std::ranges::count(active_, state, &Task::state); }

  bool has_given_up() const { return interruption_ != 0 || refusals_ >= kMostRefusalsInARow; }
  // Until a second line is tried, trouble with the first ends the batch.
  bool is_on_trial(const Task& task) const { return tried_ == 1 && task.attempts() == 0; }

  void add(std::vector<BatchLine> lines) {
    for (BatchLine& line : lines) {
      Task& task = tasks_.emplace_back(std::move(line), setting_);
      if (task.state() == State::kLeftRunning) left_running_.push_back(&task);
      if (task.state() != State::kIdle) continue;
      ++due_;
      if (task.pins_a_missing_gpu() && !std::exchange(has_warned_of_pins_, true)) {
        progress_.say(
            fmt::format("line {} sets CUDA_VISIBLE_DEVICES to a GPU that its slice will lack, "
                        "since a slice's GPUs are "
                        "numbered from 0; remove that, and let gpuslice choose",
                        task.number()));
      }
    }
    progress_.expect(due_, input_.more() >= 0);
  }

  // The lines after a bad one may depend on it, as on a "cd", so they are not run.
  void read_more() {
    std::vector<BatchLine> lines;
    try {
      input_.read_more(lines);
    } catch (const Error& error) {
      has_bad_line_ = true;
      progress_.say(fmt::format("{}. Nothing from there on will be run", error.what()));
    }
    add(std::move(lines));
  }

  // Those of a batch that was killed. To run one again meanwhile would be to run it twice at once.
  void look_for_those_left_running() {
    look_again_ = Deadline(1s);
    try {
      const Status status = setting_.agent.status({.ended_too = true});
      for (Task* task : left_running_) task->look_for_it(status.slices);
    } catch (const Error& error) {
      if (tried_ == 0) throw;
    }
    const std::size_t idle = std::ranges::count(left_running_, State::kIdle, &Task::state);
    if (idle > 0) next_ = 0;
    progress_.expect(due_ += idle, input_.more() >= 0);
    std::erase_if(left_running_,
                  [](const Task* task) { return task->state() != State::kLeftRunning; });
    if (!left_running_.empty() && !std::exchange(has_mentioned_those_left_, true)) {
      progress_.say(
          fmt::format("waiting: an earlier batch has left {} running", left_running_.size()));
    }
  }

  // One at a time until the agent has answered, so that lines start in their order.
  Task* next_to_start() {
    if (interruption_ != 0 || count(State::kAsking) + count(State::kRefused) > 0) return nullptr;
    const auto postponed = std::ranges::find(active_, State::kPostponed, &Task::state);
    if (postponed != active_.end()) return (*postponed)->wants_to_start() ? *postponed : nullptr;
    while (next_ < tasks_.size() && tasks_[next_].state() != State::kIdle) ++next_;
    if (next_ == tasks_.size() || has_given_up() || count(State::kQueued) >= kMostQueued ||
        active_.size() + left_running_.size() >= options_.jobs) {
      return nullptr;
    }
    ++tried_;
    return active_.emplace_back(&tasks_[next_++]);
  }

  void retire_ended() {
    std::erase_if(active_, [&](const Task* task) {
      if (task->has_children()) return false;
      const bool refused = task->state() == State::kRefused;
      const bool postponed = task->state() == State::kPostponed;
      if ((refused || postponed) && is_on_trial(*task)) throw Error(Code::kInvalid, task->reason());
      if (refused) ++refusals_;
      if (refused || task->state() == State::kExited ||
          (task->state() == State::kStopped && interruption_ == 0))
        progress_.count(*task);
      return !postponed;
    });
  }

  // What keeps a line from being queued or started, other than a lack of room.
  std::string trouble() const {
    const auto found = std::ranges::find_if(active_, [](const Task* task) {
      return task->state() == State::kAsking || task->state() == State::kPostponed;
    });
    // With only the first line tried, a postponement is about to be reported as a refusal.
    if (found == active_.end() || (is_on_trial(**found) && (*found)->state() == State::kPostponed))
      return "";
    return (*found)->reason();
  }

  void wait_for_news() {
    const std::size_t running = count(State::kRunning);
    const bool stalled =
        running == 0 && !active_.empty() && active_.front()->state() == State::kQueued;
    std::vector<pollfd> sources{{signals_.get(), POLLIN, 0}};
    const bool wants_lines = !has_given_up() && due_ - tried_ < kMostReadAhead;
    sources.push_back({wants_lines ? input_.more() : -1, POLLIN, 0});
    progress_.mention(trouble());
    Deadline wake = progress_.draw(running, stalled ? active_.front()->reason() : "");
    if (!left_running_.empty()) wake = wake.within(look_again_.left());
    for (const Task* task : active_) {
      if (task->news() >= 0) sources.push_back({task->news(), POLLIN, 0});
      wake = wake.within(task->due().left());
    }
    // poll itself can be short of memory or descriptors. What follows then does by looking.
    if (poll(sources.data(), sources.size(), wake.poll_timeout()) < 0) poll(nullptr, 0, 100);

    for (Task* task : active_) task->keep_time();
    for (Task* task : active_) task->hear();
    if (count(State::kRunning) > running) refusals_ = 0;
    for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof info) > 0;) {
      if (info.ssi_signo != SIGCHLD) interrupt(static_cast<int>(info.ssi_signo));
    }
    std::vector<Task*> ended;
    std::ranges::copy_if(active_, std::back_inserter(ended), &Task::notice_end);
    if (!ended.empty() && asks_usage_) ask_usage(ended);
    for (Task* task : active_) task->reap();
    for (Task* task : ended) consider_retry(*task);
    if (sources[1].revents != 0 && !has_given_up()) read_more();
    if (const std::string& problem = setting_.record->problem();
        !problem.empty() && !std::exchange(has_lost_record_, true)) {
      progress_.say("--resume may run some lines again: " + problem);
    }
  }

  void consider_retry(Task& task) {
    if (!options_.most_to_retry_with || interruption_ != 0 || !task.ran_out_of_memory()) return;
    const Bytes most = std::min(*options_.most_to_retry_with, largest_gpu());
    progress_.say(
        task.retry_with_more(most)
            ? fmt::format("line {} ran out of memory, and will run again with {}", task.number(),
                          format_need(task.memory_to_retry_with()))
            : fmt::format("line {} ran out of memory, and cannot be given enough", task.number()));
  }

  // What only a GPU that is out of service could give would be waited for without end.
  Bytes largest_gpu() const {
    try {
      const std::vector<GpuStatus> gpus = setting_.agent.status().gpus;
      const std::vector<GpuState> identities = identities_of(gpus);
      std::pair<bool, Bytes> largest;
      for (const GpuState* allowed : select_gpus(setting_.demand, identities)) {
        const GpuStatus& gpu = *std::ranges::find(gpus, allowed->gpu, &GpuStatus::uuid);
        largest = std::max(largest, std::pair(gpu.healthy && !gpu.drained, gpu.memory_usable));
      }
      return largest.second;
    } catch (const Error&) {
      return INT64_MAX;  // The agent will say what is too much when it is back.
    }
  }

  // The agent keeps few ended slices, so it is asked at once, for all that have ended together.
  void ask_usage(const std::vector<Task*>& ended) {
    protocol::Query query{.ended_too = true};
    if (ended.size() == 1) query.name = ended.front()->slice_name();
    try {
      const Status status = setting_.agent.status(query);
      for (Task* task : ended) task->take_usage(status.slices);
    } catch (const Error& error) {
      // Whoever wants out should wait for a silent agent only once.
      asks_usage_ = interruption_ == 0;
      if (asks_usage_ && !std::exchange(has_lost_usage_, true)) {
        progress_.say(fmt::format("some peaks will be missing: {}", error.what()));
      }
    }
  }

  void interrupt(int signal) {
    if (interruption_ != 0) {
      // Not for SIGHUP or SIGTERM: a closing terminal, and `timeout`, send theirs twice.
      if (signal != SIGINT) return;
      for (Task* task : active_) task->kill();
      asks_usage_ = false;  // The agent may be what the user is tired of waiting for.
      return;
    }
    interruption_ = signal;
    // The last first, so that no queued line gets the room of one that is stopped.
    std::for_each(active_.rbegin(), active_.rend(), [](Task* task) { task->stop(); });
    if (const std::size_t running = count(State::kRunning)) {
      progress_.say(fmt::format("stopping {} running; Ctrl-C again kills at once", running));
    }
  }

  const BatchOptions& options_;
  BatchInput& input_;
  const BatchSetting& setting_;
  Fd signals_;
  Progress progress_;
  Tasks tasks_;
  std::vector<Task*> active_;  // those that have a process or are postponed, in their order
  std::vector<Task*> left_running_;
  Deadline look_again_{0ms};
  std::size_t next_ = 0;  // No line before it waits to be started.
  std::size_t due_ = 0;   // of the lines so far, those that are this batch's to run
  std::size_t tried_ = 0;
  int refusals_ = 0;  // since a line last started
  int interruption_ = 0;
  bool asks_usage_ = true;
  bool has_bad_line_ = false;
  // Each of these is said once.
  bool has_lost_usage_ = false;
  bool has_lost_record_ = false;
  bool has_warned_of_pins_ = false;
  bool has_mentioned_those_left_ = false;
};

}  // namespace

BatchResult run_lines(const BatchOptions& options, BatchInput& input, std::vector<BatchLine> lines,
                      BatchSetting& setting) {
  Batch batch(options, input, std::move(lines), setting);
  std::set_new_handler(wait_for_memory);
  batch.run();
  return {.summary = options.json
                         ? batch_as_json(batch.tasks(), batch.elapsed())
                         : summarize_batch(batch.tasks(), batch.elapsed(), setting.log_directory),
          .status = batch.interruption() != 0 ? -batch.interruption()
                    : batch.has_succeeded()   ? 0
                                              : kSomeFailed};
}

}  // namespace gpuslice::cli
