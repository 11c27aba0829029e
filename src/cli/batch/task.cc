#include "cli/batch/task.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <new>

#include "base/files.h"
#include "base/spawn.h"
#include "base/text.h"
#include "base/utf8.h"
#include "cli/exit_status.h"
#include "entry/entry.h"

namespace gpuslice::cli {
namespace {

using State = Task::State;

constexpr Milliseconds kRetryPause = 500ms;
constexpr Milliseconds kLongSilence = 10s;
constexpr Milliseconds kGrace = 10s;

// People write what they would type, such as "source venv/bin/activate && ...", which dash lacks.
std::vector<std::string> in_a_shell(const std::string& command) {
  // Without --norc, bash can take itself for a remote shell under ssh, and read ~/.bashrc.
  if (access("/bin/bash", X_OK) == 0) return {"/bin/bash", "--norc", "-c", "--", command};
  return {"/bin/sh", "-c", "--", command};
}

// For a step that concerns one line alone, and is worth repeating only after a shortage.
[[noreturn]] void throw_for_line(std::string_view action, std::string_view object) {
  const int number = errno;
  constexpr int kShortages[] = {EAGAIN, EDQUOT, EMFILE, ENFILE, ENOMEM, ENOSPC};
  throw Error(std::ranges::count(kShortages, number) != 0 ? Code::kSystem : Code::kInvalid,
              fmt::format("cannot {} {}: {}", action, object, describe_errno(number)));
}

void redirect(const Fd& file, std::initializer_list<int> streams) {
  for (const int stream : streams) {
    if (dup2(file.get(), stream) < 0) throw_errno("redirect", "a standard stream");
  }
}

// The child sends a packet for each change: the state, and then the reason. It allocates nothing,
// since the news may be that memory is short.
void tell(int news, State state, std::string_view reason = {}) noexcept {
  std::array<iovec, 2> parts{
      {{&state, sizeof state}, {const_cast<char*>(reason.data()), reason.size()}}};
  const msghdr packet{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  while (sendmsg(news, &packet, MSG_NOSIGNAL) < 0 && (errno == ENOMEM || errno == ENOBUFS)) {
    poll(nullptr, 0, kRetryPause.count());
  }
}

std::string signal_name(int number) {
  constexpr std::pair<int, const char*> kNames[] = {
      {SIGHUP, "HUP"},   {SIGINT, "INT"},   {SIGILL, "ILL"},   {SIGABRT, "ABRT"},
      {SIGBUS, "BUS"},   {SIGFPE, "FPE"},   {SIGKILL, "KILL"}, {SIGSEGV, "SEGV"},
      {SIGPIPE, "PIPE"}, {SIGTERM, "TERM"}, {SIGQUIT, "QUIT"}};
  for (const auto& [known, name] : kNames) {
    if (known == number) return fmt::format("SIG{}", name);
  }
  return fmt::format("signal {}", number);
}

}  // namespace

std::string Task::slice_name() const { return fmt::format("{}.{}", setting_->name, number()); }

std::string Task::log() const {
  return fmt::format("{}/{}.log", setting_->log_directory, number());
}

std::string Task::summary() const {
  std::string text = line_.command;
  for (std::size_t at = 0; (at = text.find("\\\n", at)) != std::string::npos;) text.erase(at, 2);
  return abbreviate(printable(join(words(text), " ")), kMaxCommandLength);
}

std::string Task::outcome() const {
  if (state_ == State::kStopped) return "stopped";
  if (state_ != State::kExited) return "not run";
  if (WIFSIGNALED(status_)) return signal_name(WTERMSIG(status_));
  return status_ == 0 ? "ok" : fmt::format("exit {}", WEXITSTATUS(status_));
}

void Task::enter(State state, std::string reason) {
  state_ = state;
  reason_ = std::move(reason);
  may_retry_ = false;
  if (state == State::kRunning) started_ = Clock::now();
  due_ = state == State::kPostponed ? Deadline(kRetryPause)
         : state == State::kAsking  ? Deadline(kLongSilence)
                                    : Deadline::never();
}

void Task::keep_time() {
  if (!due_.passed()) return;
  due_ = Deadline::never();
  if (stopping_) {
    kill();
  } else if (state_ == State::kPostponed) {
    may_retry_ = true;
  } else if (state_ == State::kAsking && reason_.empty()) {
    reason_ = fmt::format("the agent at {} has not answered yet", setting_->agent.state().path());
  }
}

void Task::start() {
  try {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw_errno("create", "a socket pair");
    }
    Fd ours(ends[0]);
    const Fd theirs(ends[1]);
    const pid_t batch = getpid();
    const pid_t child = fork();
    if (child < 0) throw_errno("start", "a process");
    if (child == 0) become_command(theirs.get(), batch);
    pid_ = child;
    news_ = std::move(ours);
    enter(State::kAsking, reason_);  // What postponed it stands until there is better news.
  } catch (const Error& error) {
    enter(State::kPostponed, error.what());
  }
}

void Task::become_command(int news, pid_t batch) const noexcept {
  std::set_new_handler(nullptr);
  try {
    // A batch that is killed takes its requests out of the queue, and lets running jobs finish.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != batch) _exit(kOwnFailure);
    setsid();
    redirect(open_file("/dev/null", O_RDWR), {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO});

    const Request request{.name = slice_name(),
                          .command = summary(),
                          .demand = setting_->demand,
                          .wait = Deadline::never().left()};
    const Slice slice = setting_->agent.acquire(request, [&](const Delay& delay) {
      tell(news, delay.is_queued ? State::kQueued : State::kAsking, delay.reason);
    });
    const Environment inherited = Environment::current();
    const Environment environment = process_entry(slice, inherited).applied_to(inherited);
    const std::string path = log();
    const Fd output(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (!output) throw_for_line("open", path);
    redirect(output, {STDOUT_FILENO, STDERR_FILENO});

    // A signal that was meant for the batch, and came before setsid(), is not the command's.
    sigset_t all;
    sigfillset(&all);
    for (const timespec at_once{}; sigtimedwait(&all, nullptr, &at_once) > 0;) {
    }
    sigprocmask(SIG_SETMASK, &setting_->signal_mask, nullptr);
    prctl(PR_SET_PDEATHSIG, 0);
    tell(news, State::kRunning);
    const std::vector<std::string> shell = in_a_shell(line_.command);
    execve(shell[0].c_str(), exec_array(shell).data(), exec_array(environment.entries()).data());
    throw_for_line("run", shell[0]);
  } catch (const Error& error) {
    tell(news, may_pass(error) ? State::kPostponed : State::kRefused, error.what());
  } catch (const std::bad_alloc&) {
    tell(news, State::kPostponed, "out of memory");
  } catch (const std::exception& error) {
    tell(news, State::kRefused, error.what());
  }
  _exit(kOwnFailure);
}

void Task::hear() {
  for (std::array<char, 65536> packet; news_;) {
    const ssize_t size = recv(news_.get(), packet.data(), packet.size(), MSG_DONTWAIT);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (size <= 0) {
      news_ = Fd();
      return;
    }
    enter(static_cast<State>(packet[0]), {packet.data() + 1, packet.data() + size});
  }
}

bool Task::reaped(pid_t pid, int status) {
  if (pid == pid_) {
    pid_ = 0;
    finish(status);
    return time_.has_value();
  }
  if (pid != stopper_) return false;
  stopper_ = 0;
  if (status != 0) terminate();
  return false;
}

void Task::finish(int status) {
  hear();
  news_ = Fd();
  status_ = status;
  if (state_ == State::kRunning) {
    state_ = stopping_ ? State::kStopped : State::kExited;
    time_ = std::chrono::duration_cast<Milliseconds>(Clock::now() - started_);
  } else if (stopping_) {
    state_ = State::kIdle;
  } else if (state_ != State::kRefused && state_ != State::kPostponed) {
    state_ = State::kRefused;
    reason_ = "its process was killed while it waited for room";
  }
}

void Task::take_usage(const std::vector<SliceStatus>& slices) {
  const std::string name = slice_name();
  const SliceStatus* newest = nullptr;
  for (const SliceStatus& slice : slices) {
    if (slice.name == name && (newest == nullptr || slice.started > newest->started))
      newest = &slice;
  }
  if (newest == nullptr) return;
  Usage& usage = usage_.emplace();
  for (const GrantStatus& gpu : newest->gpus) {
    usage = {std::max(usage.peak, gpu.memory_peak), std::max(usage.limit, gpu.memory_limit),
             usage.refusals + std::min<std::int64_t>(gpu.refusals, INT32_MAX)};
  }
}

void Task::stop() {
  if (pid_ == 0 && state_ == State::kPostponed) return enter(State::kIdle, "");
  if (pid_ == 0 || std::exchange(stopping_, true)) return;
  hear();
  if (state_ != State::kRunning) return kill();
  const auto has_agent_stop_it = [&]() noexcept {
    try {
      setting_->agent.stop(slice_name());
      return true;
    } catch (const std::exception&) {
      return false;
    }
  };
  const pid_t stopper = fork();
  if (stopper == 0) _exit(has_agent_stop_it() ? 0 : kOwnFailure);
  if (stopper > 0) {
    stopper_ = stopper;
  } else if (!has_agent_stop_it()) {
    terminate();
  }
}

// Under MPS a signal can harm the job's neighbours, so this is only for when the agent has failed.
void Task::terminate() {
  if (pid_ == 0) return;
  ::kill(-pid_, SIGTERM);
  due_ = Deadline(kGrace);
}

void Task::kill() {
  due_ = Deadline::never();
  if (stopper_ != 0) ::kill(stopper_, SIGKILL);
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);  // It may have no group yet.
  ::kill(-pid_, SIGKILL);
}

}  // namespace gpuslice::cli
