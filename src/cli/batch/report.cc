#include "cli/batch/report.h"

#include <ranges>

#include "base/text.h"
#include "protocol/batch_report.h"
#include "protocol/json.h"
#include "ui/remark.h"
#include "ui/table.h"
#include "ui/terminal.h"

namespace gpuslice::cli {
namespace {

using State = Task::State;

constexpr const char* kEraseLine = "\r\x1b[K";

std::string ending_of(const Task& task) {
  const std::string line = fmt::format("line {}: {}", task.number(), task.outcome());
  if (!task.time()) return fmt::format("{}: {}", line, task.reason());
  const std::string timed = fmt::format("{} after {}", line, format_duration(*task.time()));
  return task.succeeded() ? timed : fmt::format("{}; see {}", timed, task.log());
}

std::string tally(const Tasks& tasks, Milliseconds elapsed) {
  const auto count = [&](State state) { return std::ranges::count(tasks, state, &Task::state); };
  const auto ok = std::ranges::count_if(tasks, &Task::succeeded);
  const auto due = std::ssize(tasks) - count(State::kSucceededEarlier);
  if (due == 0)
    return fmt::format("Nothing was left to run: all {} had succeeded.\n", tasks.size());
  std::string text = fmt::format("{} of {} succeeded", ok, due);
  for (const auto& [number, what] :
       {std::pair{count(State::kExited) - ok, "failed"},
        {count(State::kStopped), "stopped"},
        {due - count(State::kExited) - count(State::kStopped), "not run"}}) {
    if (number > 0) text += fmt::format(", {} {}", number, what);
  }
  text += fmt::format(", in {}.", format_duration(elapsed));
  if (due < std::ssize(tasks))
    text += fmt::format(" {} more had succeeded earlier.", std::ssize(tasks) - due);
  return text + "\n";
}

// What to ask for next time.
std::string memory_advice(const Tasks& tasks) {
  constexpr int kMostListed = 5;
  Task::Usage largest;
  int short_of_memory = 0;
  int rescued = 0;
  Bytes needed = 0;
  std::string refusals;
  for (const Task& task : tasks) {
    const Task::Usage usage = task.usage().value_or(Task::Usage{});
    if (usage.peak > largest.peak) largest = usage;
    if (task.attempts() > 1 && task.succeeded()) ++rescued;
    if (!task.ran_out_of_memory()) continue;
    needed = std::max(needed, usage.needed);
    if (++short_of_memory > kMostListed || usage.needed == 0) continue;
    refusals += fmt::format("  Line {} asked for {} at once, and so needs at least {}.\n",
                            task.number(), format_need(usage.refused), format_need(usage.needed));
  }
  std::string text =
      rescued > 0 ? fmt::format("{} succeeded only with more memory.\n", rescued) : "";
  if (short_of_memory > 0) {
    return text + fmt::format("{} failed after being refused memory: ask for {}more.\n{}",
                              short_of_memory,
                              needed > 0 ? fmt::format("--memory {} or ", spell_need(needed)) : "",
                              refusals);
  }
  if (largest.peak == 0) return text;
  return text + fmt::format("The highest peak was {} of {}.\n", format_need(largest.peak),
                            format_need(largest.limit));
}

const char* status_in_json(const Task& task) {
  if (task.state() == State::kExited) return task.succeeded() ? "succeeded" : "failed";
  if (task.state() == State::kSucceededEarlier) return "succeeded_earlier";
  return task.state() == State::kStopped ? "stopped" : "not_run";
}

double in_seconds(Milliseconds time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

Milliseconds Progress::elapsed() const {
  return std::chrono::duration_cast<Milliseconds>(Clock::now() - began_);
}

void Progress::erase() {
  if (std::exchange(drawn_, false)) write_remark(STDERR_FILENO, kEraseLine);
}

void Progress::expect(std::size_t total, bool more_may_come) {
  total_ = total;
  more_may_come_ = more_may_come;
}

std::string Progress::tally() const {
  return fmt::format("{}/{}{}", ended_, total_, more_may_come_ ? "+" : "");
}

void Progress::say(const std::string& message) {
  erase();
  remark("gpuslice: " + message);
}

void Progress::mention(const std::string& trouble) {
  if (std::exchange(trouble_, trouble) != trouble && !trouble.empty()) say("waiting: " + trouble);
}

void Progress::count(const Task& ended) {
  ++ended_;
  if (!ended.succeeded()) ++failed_;
  if (ended.succeeded() && Terminal::at(STDERR_FILENO).interactive) return;
  say(fmt::format("[{}] {}", tally(), ending_of(ended)));
}

Deadline Progress::draw(std::size_t running, const std::string& waiting_for) {
  // For a moment between one line and the next nothing runs, which is not worth a word.
  if (waiting_for.empty()) {
    mention_wait_.reset();
  } else if (!mention_wait_) {
    mention_wait_ = Deadline(ended_ == 0 ? 0s : 5s);
  }
  if (mention_wait_ && mention_wait_->passed()) {
    say("waiting: " + waiting_for);
    mention_wait_ = Deadline::never();
  }
  const Terminal terminal = Terminal::at(STDERR_FILENO);
  if (!terminal.interactive) return mention_wait_.value_or(Deadline::never());
  const pid_t foreground = tcgetpgrp(STDERR_FILENO);
  if (foreground > 0 && foreground != getpgrp()) return Deadline(1s);  // not over a shell's prompt

  const auto seconds = std::chrono::floor<std::chrono::seconds>(elapsed());
  const std::string text = fmt::format("{} done{}, {} running, {}", tally(),
                                       failed_ > 0 ? fmt::format(" ({} failed)", failed_) : "",
                                       running, seconds > 0s ? format_duration(seconds) : "0s");
  constexpr std::size_t kWidest = 40;
  // Writing in the last column would make some terminals wrap.
  const std::size_t width_left = terminal.columns - 1;
  const std::size_t width = std::min(kWidest, width_left - std::min(width_left, text.size() + 1));
  const std::size_t done = width * ended_ / std::max<std::size_t>(total_, 1);
  const std::size_t begun = width * (ended_ + running) / std::max<std::size_t>(total_, 1);
  const std::string bar =
      terminal.styled(repeat(terminal.unicode ? "█" : "#", done), "32") +
      terminal.styled(repeat(terminal.unicode ? "░" : "-", begun - done), "32") +
      terminal.styled(repeat(terminal.unicode ? "·" : ".", width - begun), "2");
  write_remark(STDERR_FILENO, fmt::format("\r{}{}{}\x1b[K", bar, width > 0 ? " " : "",
                                          terminal.cut(text, width_left)));
  drawn_ = true;
  return Deadline(seconds + 1s - elapsed());
}

std::string summarize_batch(const Tasks& tasks, Milliseconds elapsed,
                            const std::string& log_directory) {
  std::vector<Row> rows{{"LINE", "STATUS", "TIME", "PEAK", "REFUSED", "COMMAND"}};
  std::size_t reached = tasks.size();
  for (std::size_t i = reached; i-- > 0;) {
    if (tasks[i].state() == State::kIdle) reached = i;
    if (tasks[i].state() != State::kIdle && tasks[i].state() != State::kSucceededEarlier) break;
  }
  for (const Task& task :
       std::ranges::subrange(tasks.begin(), tasks.begin() + static_cast<std::ptrdiff_t>(reached))) {
    if (task.state() == State::kSucceededEarlier) continue;
    const auto& usage = task.usage();
    rows.push_back({std::to_string(task.number()), task.outcome(),
                    task.time() ? format_duration(*task.time()) : "-",
                    usage ? format_need(usage->peak) : "-",
                    usage ? std::to_string(usage->refusals) : "-", task.summary()});
  }
  std::string text = rows.size() > 1 ? format_table(std::move(rows)) + "\n" : "";
  text += tally(tasks, elapsed) + memory_advice(tasks);
  if (const auto pinned = std::ranges::count_if(
          tasks, [](const Task& task) { return task.time() && task.pins_a_missing_gpu(); })) {
    text += fmt::format("{} set CUDA_VISIBLE_DEVICES to a GPU that their slice lacked.\n", pinned);
  }
  if (reached < tasks.size()) {
    text += fmt::format("Nothing from line {} on was run.\n", tasks[reached].number());
  }
  if (std::ranges::any_of(tasks, [](const Task& task) { return task.time().has_value(); })) {
    text += fmt::format("Each line's output is in {}/LINE.log.\n", printable(log_directory));
  }
  return text;
}

std::string batch_as_json(const Tasks& tasks, Milliseconds elapsed) {
  BatchReport report{.seconds = in_seconds(elapsed)};
  for (const Task& task : tasks) {
    BatchReport::Line& line =
        report.lines.emplace_back(BatchReport::Line{.line = task.number(),
                                                    .command = task.command(),
                                                    .status = status_in_json(task),
                                                    .exit_status = task.exit_status(),
                                                    .attempts = task.attempts()});
    if (task.state() == State::kRefused) line.reason = task.reason();
    if (const auto time = task.time()) {
      line.seconds = in_seconds(*time);
      line.log = task.log();
    }
    const auto& usage = task.usage();
    if (!usage) continue;
    line.memory_limit = usage->limit;
    line.memory_peak = usage->peak;
    line.refusals = usage->refusals;
    if (usage->needed == 0) continue;
    line.memory_refused = usage->refused;
    line.memory_needed = usage->needed;
  }
  return protocol::encode(report);
}

}  // namespace gpuslice::cli
