#include "base/spawn.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "base/error.h"
#include "base/files.h"
#include "base/process.h"
#include "base/resource_limits.h"
#include "base/text.h"

namespace gpuslice {
namespace {

using Stdio = std::array<int, 3>;
enum class Parent { kUs, kNobody };

// From here to launch(), code runs between fork and exec: no allocation and no locks.

void close_from(int first) {
  constexpr long kCloseRange = 436;
  // Not ~0U, which gVisor refused until January 2025.
  if (syscall(kCloseRange, first, INT_MAX, 0) == 0) return;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  for (rlim_t fd = first; fd < std::min<rlim_t>(limit.rlim_cur, 1 << 20); ++fd) {
    close(static_cast<int>(fd));
  }
}

// Leaves `wanted` as descriptors 0 to 3 and closes the rest. Descriptor 3 closes at exec.
bool arrange_descriptors(std::array<int, 4> wanted) {
  for (int& fd : wanted) fd = fcntl(fd, F_DUPFD, 4);  // out of each other's way first
  for (int i = 0; i < 4; ++i) {
    if (dup2(wanted[i], i) < 0) return false;
  }
  close_from(4);
  return fcntl(3, F_SETFD, FD_CLOEXEC) == 0;
}

void reset_signals() {
  for (int number = 1; number < NSIG; ++number) signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
}

bool become(const std::optional<Credentials>& account) {
  if (!account || account->uid == geteuid()) return true;
  return setgroups(0, nullptr) == 0 && setgid(account->gid) == 0 && setuid(account->uid) == 0;
}

[[noreturn]] void report_errno(int report) {
  const int number = errno;
  _exit(write(report, &number, sizeof number) < 0 ? 126 : 127);
}

[[noreturn]] void become_child(const Command& command, char* const* arguments,
                               char* const* environment, Stdio stdio, int report, Parent parent) {
  if (parent == Parent::kNobody) {
    const pid_t heir = fork();
    if (heir < 0) report_errno(report);
    if (heir > 0) _exit(0);
    lift_soft_limits();
  }
  if (!arrange_descriptors({stdio[0], stdio[1], stdio[2], report})) report_errno(report);
  if (setsid() >= 0 && chdir("/") == 0 && become(command.account)) {
    reset_signals();
    execve(arguments[0], arguments, environment);
  }
  report_errno(3);
}

int reap(pid_t pid) {
  int status = 0;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  return shell_status(status);
}

std::array<Fd, 2> make_channel() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno("create", "a socket pair");
  }
  return {Fd(ends[0]), Fd(ends[1])};
}

// Returns once the exec has happened.
pid_t launch(const Command& command, Stdio stdio, Parent parent) {
  const std::vector<std::string> entries = command.environment.entries();
  const std::vector<char*> arguments = exec_array(command.arguments);
  const std::vector<char*> environment = exec_array(entries);
  auto [ours, theirs] = make_channel();

  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // The caller's handlers must not run in the child.
  const pid_t pid = fork();
  if (pid == 0) {
    become_child(command, arguments.data(), environment.data(), stdio, theirs.get(), parent);
  }
  int failure = pid < 0 ? errno : 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (pid < 0) throw_errno("start", command.arguments[0], failure);

  theirs = Fd();
  while (read(ours.get(), &failure, sizeof failure) < 0 && errno == EINTR) {
  }
  if (failure != 0 || parent == Parent::kNobody) reap(pid);
  if (failure != 0) throw_errno("run", command.arguments[0], failure);
  return pid;
}

// Files, not pipes: nobody has to drain them, and an heir that writes later gets no SIGPIPE.
Fd memory_file(std::string_view contents = {}) {
  Fd file(memfd_create("gpuslice", MFD_CLOEXEC));
  if (!file) throw_errno("create", "a file in memory");
  write_all(file.get(), contents, "a file in memory");
  lseek(file.get(), 0, SEEK_SET);
  return file;
}

std::string contents_of(const Fd& file) {
  std::string contents(std::clamp<off_t>(lseek(file.get(), 0, SEEK_END), 0, 1 << 20), '\0');
  contents.resize(std::max<ssize_t>(pread(file.get(), contents.data(), contents.size(), 0), 0));
  return contents;
}

}  // namespace

Outcome run(const Command& command, Deadline deadline, std::string_view input) {
  const Fd in = memory_file(input);
  const Fd out = memory_file();
  const Fd err = memory_file();
  const pid_t pid = launch(command, {in.get(), out.get(), err.get()}, Parent::kUs);

  std::optional<int> status;
  const auto child = Process::find(pid);
  if (!child || child->wait_until_gone(deadline)) {
    status = reap(pid);
  } else {
    kill(-pid, SIGKILL);  // Unreaped, the child keeps its group's number from being reused.
    if (child->wait_until_gone(Deadline(1s))) reap(pid);  // It may be stuck in the driver.
  }
  return {status, contents_of(out), contents_of(err)};
}

Fd start_detached(const Command& command, int output) {
  const Fd null = open_file("/dev/null", O_WRONLY);
  if (output < 0) output = null.get();
  auto [ours, theirs] = make_channel();
  shutdown(ours.get(), SHUT_WR);
  launch(command, {theirs.get(), output, output}, Parent::kNobody);
  return std::move(ours);
}

std::optional<std::string> find_program(const std::string& name, const std::string& search_path) {
  for (const std::string& directory : words(search_path, ":")) {
    const std::string path = fmt::format("{}/{}", directory, name);
    if (const auto status = status_of(path); !status || !S_ISREG(status->st_mode)) continue;
    if (access(path.c_str(), X_OK) == 0) return absolute_path(path);
    throw_if_shortage("look for", path);
  }
  return std::nullopt;
}

std::vector<char*> exec_array(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace gpuslice
