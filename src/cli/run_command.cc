// `gpuslice run` becomes its command, by exec. With no wrapper left in between, signals, job
// control and the exit status need no forwarding; the agent watches the process.
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <memory>
#include <thread>

#include "base/files.h"
#include "base/spawn.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/detach.h"
#include "cli/exit_status.h"
#include "cli/jupyter.h"
#include "cli/slice_options.h"
#include "client/client.h"
#include "client/visibility.h"
#include "containers/launch.h"
#include "entry/enclosing.h"
#include "entry/entry.h"
#include "entry/library.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

constexpr int kCannotExecute = 126;
constexpr int kCommandNotFound = 127;

struct Run {
  Request request;
  std::vector<std::string> command;
  bool detaches = false;
  bool is_a_kernel = false;     // from the hidden --kernel, by which Jupyter starts one
  const JobLog* log = nullptr;  // once it is detached
  Fd report;  // from the hidden --report=FD, by which the Python package starts a job

  // Writes the line "EVENT NUMBER TEXT" to the report, if there is one. The exec closes it, so its
  // reader can tell gpuslice's words and failures from the command's.
  bool tell(std::string_view event, int number, std::string_view text) const {
    if (!report) return false;
    write_all(report.get(), fmt::format("{} {} {}\n", event, number, printable(text)), "--report");
    return true;
  }
  void tell_why_it_waits(const std::string& reason) const {
    if (!tell("waiting", 0, reason)) remark("gpuslice: waiting: " + reason);
  }
  void tell_failure(const Error& error) const {
    tell("failed", static_cast<int>(error.code()), error.what());
  }
};

// Once the report's reader has died nobody wants the job, and its place in the queue would hold
// others up. So a thread ends this process then. The exec ends that thread.
void end_with_reader(const Fd& report) {
  std::thread([fd = report.get()] {
    pollfd event{fd, 0, 0};
    while (poll(&event, 1, -1) < 0 && errno == EINTR) continue;
    if ((event.revents & POLLERR) != 0) _exit(kOwnFailure);
  }).detach();
}

int report_exec_failure(const Run& run, int error) {
  const std::string& program = run.command.front();
  const bool searched = error == ENOENT && program.find('/') == std::string::npos;
  const bool looks_like_a_time =
      run.request.wait && searched && std::isdigit(static_cast<unsigned char>(program[0])) != 0;
  if (!run.tell("errno", error, program)) {
    remark(fmt::format("gpuslice: {}: {}{}", program,
                       searched ? "command not found" : describe_errno(error),
                       looks_like_a_time ? "; a time is given as --wait=TIME" : ""));
  }
  return error == ENOENT ? kCommandNotFound : kCannotExecute;
}

int exec_error_at(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return errno;
  if (S_ISDIR(status.st_mode)) return EISDIR;
  return access(path.c_str(), X_OK) == 0 ? 0 : errno;
}

// Why execvp would fail, or 0. A misspelt command should not have to wait in the queue to be told.
int foresee_exec_error(const std::string& program) {
  if (program.find('/') != std::string::npos) return exec_error_at(program);
  const char* search_path = std::getenv("PATH");
  int verdict = ENOENT;
  for (const std::string& directory :
       split(search_path != nullptr ? search_path : "/bin:/usr/bin", ':')) {
    const std::string path = fmt::format("{}/{}", directory.empty() ? "." : directory, program);
    const int error = exec_error_at(path);
    if (error == 0) return 0;
    if (error == EACCES && access(path.c_str(), F_OK) == 0) verdict = EACCES;
  }
  return verdict;
}

// The options that describe the slice, as they were typed.
std::vector<std::string> typed_options(const Run& run) {
  std::vector<std::string> options = Process::self().command();
  if (options.size() < run.command.size() + 2) return {};
  options.resize(options.size() - run.command.size());
  options.erase(options.begin(), options.begin() + 2);  // "gpuslice run"
  std::erase_if(options, [](const std::string& word) {
    return word == "--" || word == "--detach" || word.starts_with("--report");
  });
  return options;
}

// A server that has crashed keeps its name for as long as its workers linger. --wait waits for
// that.
Slice acquire_when_name_is_free(Run& run) {
  Request request = run.request;
  const Deadline deadline(request.wait.value_or(0ms));
  for (bool was_ending = true, has_said = false;;) {
    try {
      return Client().acquire(request,
                              [&](const Delay& delay) { run.tell_why_it_waits(delay.reason); });
    } catch (const Error& error) {
      if (error.code() != Code::kExists || !was_ending || deadline.passed()) throw;
    }
    // If it is not listed, it may have gone just now, so there is one more attempt.
    was_ending = std::ranges::any_of(
        Client().status({.name = request.name}).slices, [](const SliceStatus& slice) {
          return slice.uid == geteuid() &&
                 (slice.state == SliceState::kEnding || slice.state == SliceState::kStopping);
        });
    if (!was_ending) continue;
    if (!std::exchange(has_said, true))
      run.tell_why_it_waits(fmt::format("the last job named '{}' is still ending", request.name));
    poll(nullptr, 0, 200);
    request.wait = std::min(*request.wait, std::max(1ms, deadline.left()));
  }
}

int run_in_slice(Run& run) {
  if (run.command.empty()) {
    throw Error(Code::kInvalid, "there is no command to run", "put it after '--'");
  }
  const std::string& program = run.command.front();
  if (const int error = foresee_exec_error(program)) return report_exec_failure(run, error);
  refuse_to_nest();
  preloadable_quota_library();  // A broken installation should not have to queue to be told.
  const containers::Launch launch(run.command, [&] { return typed_options(run); });

  run.request.command = summarize_command(run.command);
  run.request.demand.visible_gpus = visible_gpus();
  launch.amend(run.request);
  if (run.report && run.request.wait) end_with_reader(run.report);
  const Slice slice = acquire_when_name_is_free(run);
  if (const auto warning = launch.warning(slice)) remark("gpuslice: warning: " + *warning);

  for (const auto& [name, value] : launch.entry_to(slice, Environment::current()).variables) {
    if ((value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str())) != 0) {
      throw_errno("set", name);
    }
  }
  const std::vector<std::string> command = launch.command_in(slice);
  if (run.log != nullptr) run.log->name(slice.name);
  if (slice.run_time) {
    remark(fmt::format("gpuslice: jobs of yours are stopped after {}",
                       format_duration(*slice.run_time)));
  }
  run.tell("granted", 0, slice.name);
  execvp(program.c_str(), exec_array(command).data());
  return report_exec_failure(run, errno);
}

// Passes on what the job reports, until its exec closes the pipe.
int relay_report(const Run& run, const Fd& report) {
  std::optional<std::string> name;
  std::string line;
  for (char next = 0; read(report.get(), &next, 1) == 1;) {
    if (next != '\n') {
      line += next;
      continue;
    }
    const std::vector<std::string> fields = split(std::exchange(line, {}), ' ');
    const int number = parse_integer<int>(fields.at(1)).value_or(0);
    const std::string text = join({fields.begin() + 2, fields.end()}, " ");
    if (fields[0] == "waiting") run.tell_why_it_waits(text);
    if (fields[0] == "granted") name = text;
    if (fields[0] == "errno") return report_exec_failure(run, number);
    if (fields[0] == "failed") throw Error(static_cast<Code>(number), text);
  }
  if (!name) throw Error(Code::kSystem, "the job's process ended before its command could start");
  if (!run.tell("granted", 0, *name)) remark(*name, STDOUT_FILENO);
  return 0;
}

int run_detached(Run& run) {
  const Fd report = detach(run.report, [&](Fd own_report, const JobLog& log) {
    run.report = std::move(own_report);
    run.log = &log;
    try {
      return run_in_slice(run);
    } catch (const Error& error) {
      run.tell_failure(error);
      return kOwnFailure;
    }
  });
  return relay_report(run, report);
}

int run_as_asked(Run& run) {
  if (run.detaches) return run_detached(run);
  try {
    return run_in_slice(run);
  } catch (const Error& error) {
    if (run.is_a_kernel && !run.command.empty()) become_refused_kernel(run.command, error);
    throw;
  }
}

}  // namespace

void add_run_command(Parser& program) {
  const auto run = std::make_shared<Run>();
  Parser command = program.subcommand("run", "Run a command in a slice of a GPU");
  add_request_options(command, run->request);
  command.flag("--detach", run->detaches,
               "Return once it has started, and keep its output for logs");
  command.flag("--sweep", run->request.demand.in_a_sweep, "");
  command.flag("--kernel", run->is_a_kernel, "");
  const auto report_to = [run, command](const std::string& text) mutable {
    const int fd = parse_integer<int>(text).value_or(-1);
    if (fcntl(fd, F_SETFD, FD_CLOEXEC) != 0) throw_errno("use descriptor", text);
    run->report = Fd(fd);
    command.divert_failures([run](const Error& error) { run->tell_failure(error); });
  };
  command.flag_with_value("--report", report_to, "");
  command.trailing_command(run->command);
  command.footer(
      "The command follows the options: gpuslice run --share 1/4 -- python train.py\n"
      "With no size, it gets a whole GPU. The exit status is its own, or 125 if gpuslice fails.");
  command.action([run] { return run_as_asked(*run); }, kOwnFailure);
}

}  // namespace gpuslice::cli
