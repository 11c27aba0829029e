#include "cli/job_log.h"

#include <sys/file.h>

#include <array>
#include <map>
#include <memory>

#include "base/files.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/slice_options.h"
#include "cli/suggestions.h"
#include "protocol/state_directory.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

constexpr const char* kNewestPart = "output";
constexpr const char* kOlderPart = "output.old";

// The user's own, even where the agent is root's.
std::string job_logs_directory() {
  StateDirectory state = StateDirectory::for_client();
  const bool has_own_agent = state.allows_agent_on_demand();
  if (!has_own_agent) state = StateDirectory::personal();
  try {
    state.claim();
  } catch (const Error&) {
    // Anybody can take that name in /tmp.
    if (has_own_agent || state.lasting_directory() == state.path()) throw;
    const std::string logs = state.lasting_directory() + "/logs";
    make_directory(logs, 0700);
    return logs;
  }
  make_directory(state.job_logs(), 0700);
  return state.job_logs();
}

// Printable text has no tab, so no two names come out alike.
std::string log_path(const std::string& logs, const std::string& job) {
  return fmt::format("{}/{}.log", logs, join(split(printable(job), '/'), "\t"));
}

bool is_finished(const Fd& log) { return flock(log.get(), LOCK_SH | LOCK_NB) == 0; }

void remove_oldest_logs(const std::string& logs) {
  std::multimap<std::time_t, std::string> finished;
  for (const std::string& name : list_directory(logs)) {
    const std::string path = fmt::format("{}/{}", logs, name);
    const Fd log(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    const auto newest = log ? status_of(kNewestPart, 0, log.get()) : std::nullopt;
    if (newest && is_finished(log)) finished.emplace(newest->st_mtime, path);
  }
  while (finished.size() >= JobLog::kMostEnded)
    remove_tree(finished.extract(finished.begin()).mapped());
}

void print_the_rest(const Fd& part) {
  std::array<char, 65536> chunk;
  for (ssize_t count = 0; (count = read(part.get(), chunk.data(), chunk.size())) != 0;) {
    if (count < 0) throw_errno("read", "the log");
    write_all(STDOUT_FILENO, {chunk.data(), static_cast<std::size_t>(count)}, "standard output");
  }
}

int print_log(const std::string& job, bool follows) {
  const Fd log(
      open(log_path(job_logs_directory(), job).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!log && errno != ENOENT) throw_errno("open the log of", job);
  if (!log) {
    throw Error(Code::kNotFound, fmt::format("you have no log of a job named '{}'", job),
                "only 'gpuslice run --detach' keeps one");
  }
  const auto is_same = [](const Fd& one, const Fd& other) {
    return one && other && identity_of(one) == identity_of(other);
  };
  for (Fd shown;;) {
    const bool is_last = !follows || is_finished(log);
    // In this order, a new part that begins meanwhile makes them the same, and hides nothing.
    Fd newest(openat(log.get(), kNewestPart, O_RDONLY | O_CLOEXEC));
    Fd older(openat(log.get(), kOlderPart, O_RDONLY | O_CLOEXEC));
    if (shown) print_the_rest(shown);
    if (!is_same(shown, newest)) {
      if (older && !is_same(older, shown) && !is_same(older, newest))
        print_the_rest(shown = std::move(older));
      if (newest) print_the_rest(shown = std::move(newest));
    }
    // The job may have no more to say, and a reader such as `grep -m1` has gone.
    if (pollfd output{STDOUT_FILENO}; is_last || poll(&output, 1, 100) > 0) return 0;
  }
}

}  // namespace

JobLog::JobLog() {
  const std::string logs = job_logs_directory();
  remove_oldest_logs(logs);
  draft_ = logs + "/new-XXXXXX";
  if (mkdtemp(draft_.data()) == nullptr) throw_errno("create a log in", logs);
  directory_ = open_file(draft_, O_RDONLY | O_DIRECTORY);
  if (flock(directory_.get(), LOCK_EX) != 0) throw_errno("lock", draft_);
  begin_part();
  if (!part_) throw_errno("create a log in", logs);
}

void JobLog::name(const std::string& job) const {
  const std::string path = log_path(parent_path(draft_), job);
  remove_tree(path);
  if (rename(draft_.c_str(), path.c_str()) != 0) throw_errno("create", path);
}

void JobLog::discard_if_unnamed() const { remove_tree(draft_); }

void JobLog::begin_part() noexcept {
  renameat(directory_.get(), kNewestPart, directory_.get(), kOlderPart);
  part_ = Fd(openat(directory_.get(), kNewestPart, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  size_ = 0;
}

void JobLog::append(std::string_view text) noexcept {
  if (!part_ || size_ + std::ssize(text) > kPartSize) begin_part();
  size_ += std::max<ssize_t>(0, write(part_.get(), text.data(), text.size()));
}

void add_logs_command(Parser& program) {
  const auto name = std::make_shared<std::string>();
  const auto follows = std::make_shared<bool>();
  Parser command = program.subcommand("logs", "Show the output of a detached job");
  command.argument("NAME", *name, "One of your own, running or ended");
  command.suggest("NAME", slice_names);
  command.flag("--follow", *follows, "Go on until the job ends");
  add_coded_errors_option(command);
  command.footer("A log has the job's last 8 to 16 MiB of output.");
  command.action([name, follows] { return print_log(*name, *follows); });
}

}  // namespace gpuslice::cli
