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
#include "containers/launch.h"
#include "ui/remark.h"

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

Task::Task(BatchLine line, const BatchSetting& setting)
    : line_(std::move(line)), setting_(&setting), key_(setting.record->key_for(line_.command)) {
  if (const auto earlier = setting.record->earlier(key_)) {
    state_ = earlier->has_succeeded ? State::kSucceededEarlier : State::kLeftRunning;
    slice_name_ = earlier->slice;
  }
}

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
  if (state_ == State::kLeftRunning) return "left running";
  if (state_ != State::kExited) return "not run";
  if (WIFSIGNALED(status_)) return signal_name(WTERMSIG(status_));
  return status_ == 0 ? "ok" : fmt::format("exit {}", WEXITSTATUS(status_));
}

std::optional<int> Task::exit_status() const {
  return time_ ? std::optional(shell_status(status_)) : std::nullopt;
}

bool Task::pins_a_missing_gpu() const {
  constexpr std::string_view kAssignment = "CUDA_VISIBLE_DEVICES=";
  const std::size_t at = line_.command.find(kAssignment);
  if (at == std::string::npos) return false;
  const std::string_view rest = std::string_view(line_.command).substr(at + kAssignment.size());
  return std::ranges::any_of(
      words(rest.substr(0, rest.find_first_of(" \t;&")), ",'\""),
      [&](const std::string& id) { return parse_integer<int>(id) >= setting_->demand.count(); });
}

// A share keeps its compute when its memory grows.
Demand Task::demand() const {
  Demand demand = setting_->demand;
  if (!retry_) return demand;
  if (demand.share) demand.compute = std::max(1, static_cast<Compute>(demand.share->of(kWholeGpu)));
  demand.share.reset();
  demand.memory = retry_->memory;
  return demand;
}

bool Task::ran_out_of_memory() const {
  const auto is_from = [&](int signal) { return exit_status() == 128 + signal; };
  return state_ == State::kExited && !succeeded() && usage_ && usage_->refusals > 0 &&
         !is_from(SIGTERM) && !is_from(SIGKILL) && !is_from(SIGINT);
}

// The allocation that was refused is seldom a job's last, so it gets more than that needs.
bool Task::retry_with_more(Bytes most) {
  if (!usage_ || setting_->demand.is_whole_gpu() || (retry_ && retry_->is_last)) return false;
  const Bytes least = std::max(usage_->needed, usage_->limit + kMiB);
  if (least > most) return false;
  retry_ = {.memory = std::min(std::max(2 * usage_->limit, least + least / 4), most),
            .least = least};
  start_again();
  return true;
}

void Task::start_again() {
  enter(State::kPostponed, "");
  due_ = Deadline::never();
  may_retry_ = true;
}

// The agent will never grant so much, as under a limit on the user.
void Task::settle_for_less() {
  constexpr Bytes kLeastStep = 128 * kMiB;
  if (!retry_ || retry_->memory == retry_->least || reason_ == protocol::kTakenOutOfQueue) {
    state_ = State::kExited;
    return;
  }
  const Bytes margin = (retry_->memory - retry_->least) / 2;
  retry_->memory = retry_->least + (margin < kLeastStep ? 0 : margin);
  retry_->is_last = true;
  start_again();
}

void Task::enter(State state, std::string reason) {
  state_ = state;
  reason_ = std::move(reason);
  may_retry_ = false;
  if (state == State::kRunning) {
    started_ = Clock::now();
    setting_->record->note_start(key_, slice_name_);
  }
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
  slice_name_ = fmt::format("{}.{}", setting_->name, number());
  if (attempts_ > 0) slice_name_ += fmt::format(".{}", attempts_ + 1);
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

Fd Task::open_log() const {
  const std::string path = log();
  if (attempts_ == 0 && setting_->keeps_old_logs && identity_of(path)) {
    int copy = 1;
    while (identity_of(fmt::format("{}.{}", path, copy))) ++copy;
    if (rename(path.c_str(), fmt::format("{}.{}", path, copy).c_str()) != 0)
      throw_for_line("rename", path);
  }
  Fd output(
      open(path.c_str(), O_WRONLY | O_CREAT | (retry_ ? O_APPEND : O_TRUNC) | O_CLOEXEC, 0666));
  if (!output) throw_for_line("open", path);
  if (retry_)
    remark(fmt::format("gpuslice: running it again with {}", format_need(retry_->memory)),
           output.get());
  return output;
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
                          .demand = demand(),
                          .wait = Deadline::never().left()};
    const Slice slice = setting_->agent.acquire(request, [&](const Delay& delay) {
      tell(news, delay.is_queued ? State::kQueued : State::kAsking, delay.reason);
    });
    const Environment inherited = Environment::current();
    const Environment environment =
        containers::command_entry(slice, {"sh", "-c", line_.command}, inherited)
            .applied_to(inherited);
    redirect(open_log(), {STDOUT_FILENO, STDERR_FILENO});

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

bool Task::notice_end() {
  siginfo_t ending{};
  if (pid_ == 0 || waitid(P_PID, pid_, &ending, WEXITED | WNOHANG | WNOWAIT) != 0 ||
      ending.si_pid == 0)
    return false;
  unreaped_ = std::exchange(pid_, 0);
  const int before = attempts_;
  finish(ending.si_code == CLD_EXITED ? W_EXITCODE(ending.si_status, 0) : ending.si_status);
  return attempts_ > before;
}

void Task::reap() {
  if (unreaped_ != 0) waitpid(std::exchange(unreaped_, 0), nullptr, 0);
  int status = 0;
  if (stopper_ == 0 || waitpid(stopper_, &status, WNOHANG) == 0) return;
  stopper_ = 0;
  if (status != 0) terminate();
}

void Task::finish(int status) {
  hear();
  news_ = Fd();
  if (state_ == State::kRunning) {
    ++attempts_;
    status_ = status;
    state_ = stopping_ ? State::kStopped : State::kExited;
    time_ = std::chrono::duration_cast<Milliseconds>(Clock::now() - started_);
    usage_.reset();
    setting_->record->note_end(key_, succeeded());
  } else if (stopping_) {
    state_ = attempts_ > 0 ? State::kExited : State::kIdle;
  } else if (state_ != State::kRefused && state_ != State::kPostponed) {
    state_ = attempts_ > 0 ? State::kExited : State::kRefused;
    reason_ = "its process was killed while it waited for room";
  } else if (state_ == State::kRefused && attempts_ > 0) {
    settle_for_less();
  }
}

const SliceStatus* Task::newest_slice_in(const std::vector<SliceStatus>& slices) const {
  const SliceStatus* newest = nullptr;
  for (const SliceStatus& slice : slices) {
    if (slice.name != slice_name_ || slice.uid.value_or(geteuid()) != geteuid()) continue;
    if (newest == nullptr || slice.started > newest->started) newest = &slice;
  }
  return newest;
}

void Task::take_usage(const std::vector<SliceStatus>& slices) {
  const SliceStatus* slice = newest_slice_in(slices);
  if (slice == nullptr) return;
  // A trainer that saves a checkpoint on SIGTERM exits with 0, but has not finished.
  if (slice->stopped && succeeded()) {
    state_ = State::kStopped;
    setting_->record->note_end(key_, false);
  }
  Usage& usage = usage_.emplace();
  for (const GrantStatus& gpu : slice->gpus) {
    usage.peak = std::max(usage.peak, gpu.memory_peak);
    usage.limit = std::max(usage.limit, gpu.memory_limit);
    usage.refusals += std::min<std::int64_t>(gpu.refusals, INT32_MAX);
    if (gpu.memory_needed <= usage.needed) continue;
    usage.refused = gpu.memory_refused.value_or(0);
    usage.needed = gpu.memory_needed.value_or(0);
  }
  if (usage.needed > 0) usage.needed = std::max(usage.needed, usage.peak);
}

// If it is not known to have succeeded, it is run again.
void Task::look_for_it(const std::vector<SliceStatus>& slices) {
  const SliceStatus* slice = newest_slice_in(slices);
  if (slice != nullptr && !slice->ended) return;
  const bool has_succeeded = slice != nullptr && slice->exit_status == 0 && !slice->stopped;
  state_ = has_succeeded ? State::kSucceededEarlier : State::kIdle;
  setting_->record->note_end(key_, has_succeeded);
}

void Task::stop() {
  if (pid_ == 0 && state_ == State::kPostponed)
    return enter(attempts_ > 0 ? State::kExited : State::kIdle, "");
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
