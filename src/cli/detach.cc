#include "cli/detach.h"

#include <sys/wait.h>

#include <array>
#include <csignal>
#include <future>

#include "base/files.h"
#include "base/text.h"
#include "client/client.h"

namespace gpuslice::cli {
namespace {

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("create", "a pipe");
    reader = Fd(ends[0]);
    writer = Fd(ends[1]);
  }

  Fd reader;
  Fd writer;
};

void set_streams(const Fd& input, const Fd& output) {
  dup2(input.get(), STDIN_FILENO);
  dup2(output.get(), STDOUT_FILENO);
  dup2(output.get(), STDERR_FILENO);
}

// Before Linux 6.15, the agent can learn an exit status only until the process is reaped. Any
// question makes it look.
int reap_after_agent_has_seen(pid_t job, const StateDirectory& state) {
  siginfo_t ending{};
  while (waitid(P_PID, job, &ending, WEXITED | WNOWAIT) != 0 && errno == EINTR) continue;
  try {
    Client(state, StartAgent::kNever).status({.name = ""});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the log has the status all the same.
  }
  int status = 0;
  waitpid(job, &status, 0);
  return shell_status(status);
}

// One may be a lock, or a pipe whose reader waits for its end. Our own all close on exec.
void close_inherited_files() {
  for (const std::string& name : list_directory("/proc/self/fd")) {
    const int file = parse_integer<int>(name).value_or(-1);
    if (file > STDERR_FILENO && fcntl(file, F_GETFD) == 0) close(file);
  }
}

[[noreturn]] void keep_log(pid_t job, const Fd& output, JobLog& log,
                           const StateDirectory& state) noexcept {
  // It ends with the job, which would die of SIGPIPE without it.
  for (const int number : {SIGXFSZ, SIGTERM, SIGHUP, SIGINT}) std::signal(number, SIG_IGN);
  try {
    close_inherited_files();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the log matters more.
  }
  std::ignore = chdir("/");
  auto status = std::async(reap_after_agent_has_seen, job, state);
  std::array<char, 65536> chunk;
  bool ends_a_line = true;
  for (ssize_t count = 0; (count = read(output.get(), chunk.data(), chunk.size())) != 0;) {
    if (count < 0) continue;
    log.append({chunk.data(), static_cast<std::size_t>(count)});
    ends_a_line = chunk[count - 1] == '\n';
  }
  if (const int ended = status.get(); ended != 0) {
    log.append(
        fmt::format("{}gpuslice: the job ended with status {}\n", ends_a_line ? "" : "\n", ended));
  }
  log.discard_if_unnamed();
  _exit(0);
}

}  // namespace

Fd detach(Fd& callers_own, const std::function<int(Fd report, const JobLog& log)>& become_job) {
  const StateDirectory state = StateDirectory::for_client();
  const Fd null = open_file("/dev/null", O_RDWR);
  Pipe report;
  Pipe output;
  JobLog log;
  const pid_t keeper = fork();
  if (keeper < 0) throw_errno("start", "a process");
  if (keeper > 0) return std::move(report.reader);

  report.reader = Fd();
  callers_own = Fd();
  setsid();
  set_streams(null, null);
  std::signal(SIGCHLD, SIG_DFL);  // Ignored, it would discard the exit status.
  const pid_t job = fork();
  if (job == 0) {
    setsid();  // so that what it sends to its group spares the log
    set_streams(null, output.writer);
    setenv("PYTHONUNBUFFERED", "1", 0);  // Into a pipe, Python holds its prints back.
    _exit(become_job(std::move(report.writer), log));
  }
  if (job < 0) {
    log.discard_if_unnamed();
    _exit(1);
  }
  report.writer = Fd();
  output.writer = Fd();
  keep_log(job, output.reader, log, state);
}

}  // namespace gpuslice::cli
