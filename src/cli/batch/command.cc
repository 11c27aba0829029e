#include <memory>

#include "base/files.h"
#include "base/text.h"
#include "cli/batch/batch.h"
#include "cli/batch/log_directory.h"
#include "cli/commands.h"
#include "cli/exit_status.h"
#include "cli/slice_options.h"
#include "client/visibility.h"
#include "entry/enclosing.h"
#include "entry/library.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

// "sweep" for "jobs/sweep.txt".
std::string stem_of(const std::string& path) {
  const std::string name = base_name(path);
  const std::string stem = name.substr(0, name.rfind('.'));
  constexpr std::size_t kLongest = 48;
  const bool is_plain =
      stem.size() <= kLongest && printable(stem) == stem && !stem.starts_with('-');
  return stem.empty() || !is_plain || path.starts_with("/dev/") ? "batch" : stem;
}

BatchRecord::Past past_of(const BatchOptions& options, const std::string& stem,
                          std::span<const BatchLine> lines) {
  if (!options.resumes) return {};
  const std::optional<std::string> logs = options.logs ? options.logs : latest_logs(stem, lines);
  if (!logs || !identity_of(*logs + BatchRecord::kFile)) {
    remark(fmt::format("gpuslice: {} has no earlier run to resume, so every line is run",
                       options.logs.value_or(stem + "-logs")));
    return {};
  }
  BatchRecord::Past past = BatchRecord::read(*logs);
  const auto has_succeeded = [](const auto& entry) { return entry.second.has_succeeded; };
  remark(fmt::format("gpuslice: resuming from {}, where {} succeeded", *logs,
                     std::ranges::count_if(past, has_succeeded)));
  return past;
}

// Gives the exit status, or the negative of the signal that interrupted it.
int run_batch(const BatchOptions& options) {
  validate(options.demand);
  if (options.most_to_retry_with && options.most_to_retry_with <= options.demand.memory) {
    throw Error(Code::kInvalid, "the size of --retry-oom is not above that of --memory",
                "give the most that a line may have");
  }
  BatchInput input(options.file);
  std::vector<BatchLine> lines = input.read_start();
  refuse_to_nest();
  preloadable_quota_library();
  const std::string stem = stem_of(options.file);
  BatchSetting setting{options.demand, fmt::format("{}-{}", stem, getpid())};
  setting.demand.visible_gpus = visible_gpus();
  setting.demand.in_a_sweep = true;
  BatchRecord::Past past = past_of(options, stem, lines);
  const LogDirectory logs(options.logs, stem);
  BatchRecord record(logs.path(), std::move(past));
  setting.log_directory = logs.path();
  setting.keeps_old_logs = options.resumes;
  setting.record = &record;

  const auto [summary, status] = run_lines(options, input, std::move(lines), setting);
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
  command.option(
      "--jobs", "N", [options](const std::string& text) { options->jobs = parse_count(text); },
      "Run at most N at once");
  command.flag_with_value(
      "--retry-oom",
      [options](const std::string& text) {
        options->most_to_retry_with = text.empty() ? INT64_MAX : parse_size(text);
      },
      "Give more to a line that runs out of memory; --retry-oom=MOST");
  command.flag("--resume", options->resumes, "Run only what did not succeed last time");
  command.flag("--json", options->json, "Print the summary as JSON");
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
