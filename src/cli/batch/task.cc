#include "cli/batch/task.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>

#include "base/files.h"
#include "base/spawn.h"
#include "base/text.h"
#include "base/utf8.h"
#include "client/client.h"
#include "entry/entry.h"
#include "protocol/json.h"

namespace gpuslice::cli {
namespace {

using namespace protocol;

constexpr int kOwnFailure = 125;

// People write what they would type, such as "source venv/bin/activate && ...", which dash lacks.
std::vector<std::string> in_a_shell(const std::string& command) {
  // Without --norc, bash can take itself for a remote shell under ssh, and read ~/.bashrc.
  if (access("/bin/bash", X_OK) == 0) return {"/bin/bash", "--norc", "-c", "--", command};
  return {"/bin/sh", "-c", "--", command};
}

pid_t fork_or_throw() {
  const pid_t pid = fork();
  if (pid < 0) throw_errno("start", "a process");
  return pid;
}

void redirect(const Fd& file, std::initializer_list<int> streams) {
  for (const int stream : streams) {
    if (dup2(file.get(), stream) < 0) throw_errno("redirect", "a standard stream");
  }
}

// The child passes on what the agent tells it, one reply in each packet.
void tell(int news, const Reply& reply) {
  const std::string packet = encode(reply);
  send(news, packet.data(), packet.size(), MSG_NOSIGNAL);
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

void Task::start() {
  try {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw_errno("create", "a socket pair");
    }
    Fd ours(ends[0]);
    const Fd theirs(ends[1]);
    const pid_t batch = getpid();
    pid_ = fork_or_throw();
    if (pid_ == 0) become_command(theirs.get(), batch);
    news_ = std::move(ours);
    state_ = State::kAsking;
  } catch (const Error& error) {
    state_ = State::kRefused;
    reason_ = error.what();
  }
}

void Task::become_command(int news, pid_t batch) const {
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
    const Slice slice =
        Client().acquire(request, [&](const Delay& delay) { tell(news, Waiting{delay.reason}); });
    const Environment inherited = Environment::current();
    const Environment environment = process_entry(slice, inherited).applied_to(inherited);
    redirect(open_file(log(), O_WRONLY | O_CREAT | O_TRUNC, 0666), {STDOUT_FILENO, STDERR_FILENO});

    // A signal that was meant for the batch, and came before setsid(), is not the command's.
    sigset_t all;
    sigfillset(&all);
    for (const timespec at_once{}; sigtimedwait(&all, nullptr, &at_once) > 0;) {
    }
    sigprocmask(SIG_SETMASK, &setting_->signal_mask, nullptr);
    prctl(PR_SET_PDEATHSIG, 0);
    tell(news, Done{});
    const std::vector<std::string> shell = in_a_shell(line_.command);
    execve(shell[0].c_str(), exec_array(shell).data(), exec_array(environment.entries()).data());
    throw_errno("run", shell[0]);
  } catch (const std::exception& error) {
    tell(news, Failure{Code::kSystem, error.what()});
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
    const auto reply = decode<Reply>({packet.data(), static_cast<std::size_t>(size)});
    if (const auto* waiting = std::get_if<Waiting>(&reply)) {
      state_ = State::kQueued;
      reason_ = waiting->reason;
    } else if (const auto* failure = std::get_if<Failure>(&reply)) {
      state_ = State::kRefused;
      reason_ = failure->cause;
    } else {
      state_ = State::kRunning;
      started_ = Clock::now();
    }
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
  if (status != 0 && pid_ != 0) {
    ::kill(-pid_, SIGTERM);
    grace_ = Deadline(10s);
  }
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
  } else if (state_ != State::kRefused) {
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
  if (pid_ == 0 || std::exchange(stopping_, true)) return;
  hear();
  if (state_ != State::kRunning) return kill();
  stopper_ = fork();
  if (stopper_ < 0) {
    stopper_ = 0;
    return kill();
  }
  if (stopper_ != 0) return;
  try {
    Client().stop(slice_name());
    _exit(0);
  } catch (const std::exception&) {
    _exit(kOwnFailure);
  }
}

void Task::kill() {
  grace_ = Deadline::never();
  if (stopper_ != 0) ::kill(stopper_, SIGKILL);
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);  // It may have no group yet.
  ::kill(-pid_, SIGKILL);
}

}  // namespace gpuslice::cli
