#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <memory>
#include <new>

#include "base/files.h"
#include "base/text.h"
#include "cli/batch/report.h"
#include "cli/commands.h"
#include "cli/exit_status.h"
#include "cli/slice_options.h"
#include "client/client.h"
#include "client/visibility.h"
#include "entry/enclosing.h"
#include "entry/library.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

using State = Task::State;

constexpr int kInterrupts[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};

struct BatchOptions {
  Demand demand;
  std::string file;
  std::optional<std::string> logs;
};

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
  Batch(std::vector<BatchLine> lines, BatchSetting& setting)
      : agent_(setting.agent),
        signals_(take_signals(setting.signal_mask)),
        progress_(lines.size()) {
    for (BatchLine& line : lines) tasks_.emplace_back(std::move(line), setting);
  }
  Batch(const Batch&) = delete;
  ~Batch() {
    for (Task* task : active_) task->kill();
  }

  // Returns when no child is left. Throws, having run nothing, if the first request is refused.
  void run() {
    for (;;) {
      retire_ended();
      if (Task* task = next_to_start()) {
        task->start();
      } else if (active_.empty()) {
        return;
      } else {
        wait_for_news();
      }
    }
  }

  const std::vector<Task>& tasks() const { return tasks_; }
  Milliseconds elapsed() const { return progress_.elapsed(); }
  int interruption() const { return interruption_; }

 private:
  // Enough to take this user's turns when several slices end together, and few enough that a file
  // of any length is no burden on the queue.
  static constexpr std::size_t kMostQueued = 4;
  // Every line asks for the same, so refusals in a row mean that the rest would be refused too.
  static constexpr int kMostRefusalsInARow = 3;

  std::size_t count(State state) const { return std::ranges::count(active_, state, &Task::state); }

  // One at a time until the agent has answered, so that lines start in their order.
  Task* next_to_start() {
    if (interruption_ != 0 || count(State::kAsking) + count(State::kRefused) > 0) return nullptr;
    const auto postponed = std::ranges::find(active_, State::kPostponed, &Task::state);
    if (postponed != active_.end()) return (*postponed)->wants_to_start() ? *postponed : nullptr;
    const bool wants_another = next_ < tasks_.size() && refusals_ < kMostRefusalsInARow &&
                               count(State::kQueued) < kMostQueued;
    return wants_another ? active_.emplace_back(&tasks_[next_++]) : nullptr;
  }

  void retire_ended() {
    std::erase_if(active_, [&](const Task* task) {
      if (task->has_children()) return false;
      const bool refused = task->state() == State::kRefused;
      const bool postponed = task->state() == State::kPostponed;
      if ((refused || postponed) && next_ == 1) throw Error(Code::kInvalid, task->reason());
      if (refused) ++refusals_;
      if (refused || task->state() == State::kExited) progress_.count(*task);
      return !postponed;
    });
  }

  // What keeps a line from being queued or started, other than a lack of room.
  std::string trouble() const {
    const auto found = std::ranges::find_if(active_, [](const Task* task) {
      return task->state() == State::kAsking || task->state() == State::kPostponed;
    });
    // With only the first line tried, a postponement is about to be reported as a refusal.
    if (found == active_.end() || (next_ == 1 && (*found)->state() == State::kPostponed)) return "";
    return (*found)->reason();
  }

  void wait_for_news() {
    const std::size_t running = count(State::kRunning);
    const bool stalled = running == 0 && active_.front()->state() == State::kQueued;
    std::vector<pollfd> sources{{signals_.get(), POLLIN, 0}};
    progress_.mention(trouble());
    Deadline wake = progress_.draw(running, stalled ? active_.front()->reason() : "");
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
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      for (Task* task : active_) {
        if (task->reaped(pid, status)) ended.push_back(task);
      }
    }
    if (!ended.empty() && asks_usage_) ask_usage(ended);
  }

  // The agent keeps few ended slices, so it is asked at once, for all that have ended together.
  void ask_usage(const std::vector<Task*>& ended) {
    protocol::Query query{.ended_too = true};
    if (ended.size() == 1) query.name = ended.front()->slice_name();
    try {
      const Status status = agent_.status(query);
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

  const Client& agent_;
  Fd signals_;
  Progress progress_;
  std::vector<Task> tasks_;
  std::vector<Task*> active_;  // those that have a process or are postponed, in their order
  std::size_t next_ = 0;
  int refusals_ = 0;  // since a line last started
  int interruption_ = 0;
  bool asks_usage_ = true;
  bool has_lost_usage_ = false;
};

// "sweep" for "jobs/sweep.txt".
std::string stem_of(const std::string& path) {
  const std::string name = base_name(path);
  const std::string stem = name.substr(0, name.rfind('.'));
  constexpr std::size_t kLongest = 48;
  const bool is_plain =
      stem.size() <= kLongest && printable(stem) == stem && !stem.starts_with('-');
  return stem.empty() || !is_plain || path.starts_with("/dev/") ? "batch" : stem;
}

// Removed again if it is ours and stays empty.
class LogDirectory {
 public:
  // Unless the user names one, it is new, so that an earlier run's logs are kept.
  LogDirectory(const std::optional<std::string>& given, const std::string& stem)
      : path_(given.value_or(stem + "-logs")) {
    if (given && given->find('/') != std::string::npos) make_parents();
    for (int i = 2; !(is_new_ = mkdir(path_.c_str(), 0777) == 0); ++i) {
      if (errno != EEXIST) fail();
      if (given) break;
      path_ = fmt::format("{}-logs.{}", stem, i);
    }
    if (access((path_ + "/.").c_str(), W_OK | X_OK) != 0) fail();
  }
  LogDirectory(const LogDirectory&) = delete;
  ~LogDirectory() {
    if (is_new_) rmdir(path_.c_str());
  }

  const std::string& path() const { return path_; }

 private:
  void make_parents() {
    while (path_.size() > 1 && path_.ends_with('/')) path_.pop_back();
    for (std::size_t end = 0; (end = path_.find('/', end + 1)) != std::string::npos;) {
      mkdir(path_.substr(0, end).c_str(), 0777);
    }
  }
  [[noreturn]] void fail() const {
    throw Error(Code::kSystem,
                fmt::format("cannot write logs in {}: {}", path_, describe_errno(errno)),
                "name another directory with --logs");
  }

  std::string path_;
  bool is_new_ = false;
};

// Gives the exit status, or the negative of the signal that interrupted it.
int run_batch(const BatchOptions& options) {
  validate(options.demand);
  std::vector<BatchLine> lines = read_batch_file(options.file);
  refuse_to_nest();
  preloadable_quota_library();
  const std::string stem = stem_of(options.file);
  BatchSetting setting{options.demand, fmt::format("{}-{}", stem, getpid())};
  setting.demand.visible_gpus = visible_gpus();
  const LogDirectory logs(options.logs, stem);
  setting.log_directory = logs.path();

  auto batch = std::make_unique<Batch>(std::move(lines), setting);
  std::set_new_handler(wait_for_memory);
  batch->run();
  const std::string summary = summarize_batch(batch->tasks(), batch->elapsed(), logs.path());
  const int status = batch->interruption() != 0 ? -batch->interruption()
                     : std::ranges::all_of(batch->tasks(), &Task::succeeded) ? 0
                                                                             : kSomeFailed;
  batch.reset();  // Its bar goes first.
  try {
    write_all(STDOUT_FILENO, summary, "standard output");
  } catch (const Error& error) {
    remark(fmt::format("gpuslice: {}", error.what()));
    return status != 0 ? status : kSomeFailed;  // kOwnFailure would say that nothing was run.
  }
  return status;
}

// A shell stops its script only if the program died of the interrupt.
int die_of(int signal) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  sigprocmask(SIG_UNBLOCK, &only, nullptr);
  if (signal != SIGQUIT) raise(signal);  // A core file would be of no use.
  return 128 + signal;
}

}  // namespace

void add_batch_command(Parser& program) {
  const auto options = std::make_shared<BatchOptions>();
  Parser command = program.subcommand("batch", "Run a file of commands, as many at once as fit");
  command.argument("FILE", options->file, "One shell command on each line; - for standard input");
  add_demand_options(command, options->demand);
  command.option("--logs", "DIR", options->logs, "Where LINE.log goes (default: a new FILE-logs)");
  command.footer(
      "Each command gets a slice of its own: gpuslice batch --memory 6G trials.txt\n"
      "The exit status is 0 if all succeed, 1 if any does not, and 125 if the batch cannot start.");
  command.action(
      [options] {
        const int status = run_batch(*options);
        return status < 0 ? die_of(-status) : status;
      },
      kOwnFailure);
}

}  // namespace gpuslice::cli
