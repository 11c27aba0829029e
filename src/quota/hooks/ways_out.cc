// Two things that a job does without calling CUDA, and that would part its processes from their
// slice: changing to another user, and asking an engine for a container.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <span>
#include <string_view>

#include "ledger/access.h"
#include "quota/log.h"
#include "quota/real.h"
#include "quota/source.h"

namespace gpuslice::quota {
namespace {

constexpr auto kUnchanged = static_cast<uid_t>(-1);

// A slice's files are its user's. Root can still open them to the user that it is about to become.
void open_slice_to(uid_t user) {
  if (user == kUnchanged || user == 0 || syscall(SYS_geteuid) != 0) return;
  const KeepErrno keep;
  const char* directory = slice_directory();
  // A container's slice is open to all of its users.
  if (directory == nullptr || std::string_view(directory) == ledger::kContainerSlice) return;
  // Two services may be starting at once, and each rewrites the whole list.
  const int lock = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (lock < 0) return;
  const timespec pause{.tv_nsec = 1'000'000};
  for (int tries = 0; tries < 1000 && syscall(SYS_flock, lock, LOCK_EX | LOCK_NB) != 0; ++tries) {
    nanosleep(&pause, nullptr);
  }
  for (const char* name : {ledger::kLedgerFile, ledger::kPidSocket}) {
    ledger::Text<PATH_MAX> path;
    std::snprintf(path.data(), path.size(), "%s/%s", directory, name);
    ledger::admit(path.data(), user, ACL_READ | ACL_WRITE);  // If not, cuInit will say why.
  }
  close(lock);
}

template <FunctionName kName, typename... Ids>
int change_user(uid_t effective, Ids... ids) {
  static constinit std::atomic<void*> next = nullptr;
  if (next == nullptr) next = real_dlsym()(RTLD_NEXT, kName.text);
  open_slice_to(effective);
  return reinterpret_cast<int (*)(Ids...)>(next.load())(ids...);
}

// `gpuslice run` gives a container the slice only if the engine is its own command. One that a
// script starts is no descendant of the job, so the agent cannot tell whose it is.
[[gnu::constructor]] void warn_of_container(int count, char** values) {
  const std::span<char*> arguments(values, count);
  if (arguments.empty()) return;
  const char* program = arguments.front();
  for (const char* at = program; *at != '\0'; ++at) {
    if (*at == '/') program = at + 1;
  }
  const auto is_one_of = [](std::string_view word, std::initializer_list<std::string_view> list) {
    return std::ranges::find(list, word) != list.end();
  };
  if (!is_one_of(program, {"docker", "docker-compose", "nerdctl", "podman"})) return;
  bool starts_one = false;
  for (const char* word : arguments) {
    if (std::strstr(word, ledger::kContainerSlice) != nullptr ||
        std::strstr(word, "gpuslice.io/") != nullptr) {
      return;
    }
    starts_one = starts_one || is_one_of(word, {"exec", "run", "start", "up"});
  }
  const KeepErrno keep;
  if (!starts_one || slice_directory() == nullptr) return;
  log(Level::kWarning,
      "what %s starts is outside this slice, so the limits will not hold for it; give the "
      "container "
      "a gpuslice.io device, or make '%s run' the command of 'gpuslice run'",
      program, std::string_view(program) == "docker-compose" ? "docker" : program);
}

}  // namespace
}  // namespace gpuslice::quota

using gpuslice::quota::change_user;

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int setuid(uid_t user) noexcept { return change_user<"setuid">(user, user); }
int seteuid(uid_t user) noexcept { return change_user<"seteuid">(user, user); }
int setreuid(uid_t real, uid_t effective) noexcept {
  return change_user<"setreuid">(effective, real, effective);
}
int setresuid(uid_t real, uid_t effective, uid_t saved) noexcept {
  return change_user<"setresuid">(effective, real, effective, saved);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility pop
