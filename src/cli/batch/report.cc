#include "cli/batch/report.h"

#include "base/text.h"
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

std::string tally(std::span<const Task> tasks, Milliseconds elapsed) {
  const auto ok = std::ranges::count_if(tasks, &Task::succeeded);
  const auto exited = std::ranges::count(tasks, State::kExited, &Task::state);
  const auto stopped = std::ranges::count(tasks, State::kStopped, &Task::state);
  std::string text = fmt::format("{} of {} succeeded", ok, tasks.size());
  for (const auto& [count, what] : {std::pair{exited - ok, "failed"},
                                    {stopped, "stopped"},
                                    {std::ssize(tasks) - exited - stopped, "not run"}}) {
    if (count > 0) text += fmt::format(", {} {}", count, what);
  }
  return fmt::format("{}, in {}.\n", text, format_duration(elapsed));
}

// What to ask for next time.
std::string memory_advice(std::span<const Task> tasks) {
  Task::Usage largest;
  int short_of_memory = 0;
  for (const Task& task : tasks) {
    const Task::Usage usage = task.usage().value_or(Task::Usage{});
    if (usage.peak > largest.peak) largest = usage;
    if (usage.refusals > 0 && task.state() == State::kExited && !task.succeeded()) {
      ++short_of_memory;
    }
  }
  if (short_of_memory > 0) {
    return fmt::format("{} failed after being refused memory: ask for more.\n", short_of_memory);
  }
  if (largest.peak == 0) return "";
  return fmt::format("The highest peak was {} of {}.\n", format_size(largest.peak),
                     format_size(largest.limit));
}

}  // namespace

Milliseconds Progress::elapsed() const {
  return std::chrono::duration_cast<Milliseconds>(Clock::now() - began_);
}

void Progress::erase() {
  if (std::exchange(drawn_, false)) write_remark(STDERR_FILENO, kEraseLine);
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
  say(fmt::format("[{}/{}] {}", ended_, total_, ending_of(ended)));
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
  const std::string text = fmt::format("{}/{} done{}, {} running, {}", ended_, total_,
                                       failed_ > 0 ? fmt::format(" ({} failed)", failed_) : "",
                                       running, seconds > 0s ? format_duration(seconds) : "0s");
  constexpr std::size_t kWidest = 40;
  // Writing in the last column would make some terminals wrap.
  const std::size_t width_left = terminal.columns - 1;
  const std::size_t width = std::min(kWidest, width_left - std::min(width_left, text.size() + 1));
  const std::size_t done = width * ended_ / total_;
  const std::size_t begun = width * (ended_ + running) / total_;
  const std::string bar =
      terminal.styled(repeat(terminal.unicode ? "█" : "#", done), "32") +
      terminal.styled(repeat(terminal.unicode ? "░" : "-", begun - done), "32") +
      terminal.styled(repeat(terminal.unicode ? "·" : ".", width - begun), "2");
  write_remark(STDERR_FILENO, fmt::format("\r{}{}{}\x1b[K", bar, width > 0 ? " " : "",
                                          terminal.cut(text, width_left)));
  drawn_ = true;
  return Deadline(seconds + 1s - elapsed());
}

std::string summarize_batch(std::span<const Task> tasks, Milliseconds elapsed,
                            const std::string& log_directory) {
  std::vector<Row> rows{{"LINE", "STATUS", "TIME", "PEAK", "REFUSED", "COMMAND"}};
  std::size_t reached = tasks.size();
  while (reached > 0 && tasks[reached - 1].state() == State::kIdle) --reached;
  for (const Task& task : tasks.first(reached)) {
    const auto& usage = task.usage();
    rows.push_back({std::to_string(task.number()), task.outcome(),
                    task.time() ? format_duration(*task.time()) : "-",
                    usage ? format_size(usage->peak) : "-",
                    usage ? std::to_string(usage->refusals) : "-", task.summary()});
  }
  std::string text = reached > 0 ? format_table(std::move(rows)) + "\n" : "";
  text += tally(tasks, elapsed) + memory_advice(tasks);
  if (reached < tasks.size()) {
    text += fmt::format("Nothing from line {} on was run.\n", tasks[reached].number());
  }
  if (std::ranges::any_of(tasks, [](const Task& task) { return task.time().has_value(); })) {
    text += fmt::format("Each line's output is in {}/LINE.log.\n", printable(log_directory));
  }
  return text;
}

}  // namespace gpuslice::cli
