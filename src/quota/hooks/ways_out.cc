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

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> list) {
  return std::ranges::find(list, word) != list.end();
}

bool mentions(std::span<char*> arguments, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(arguments, [&](const char* word) { return is_one_of(word, words); });
}

// `gpuslice run` gives a container the slice only if the engine is its own command. One that a
// script starts is no descendant of the job, so the agent cannot tell whose it is.
void warn_of_container(const char* engine, std::span<char*> arguments) {
  const auto has_its_slice = [](const char* word) {
    return std::ranges::any_of(
        std::array{ledger::kContainerSlice, ledger::kSliceVariable, "gpuslice.io/"},
        [&](const char* mark) { return std::strstr(word, mark) != nullptr; });
  };
  if (!mentions(arguments, {"exec", "run", "start", "up"}) ||
      std::ranges::any_of(arguments, has_its_slice)) {
    return;
  }
  log(Level::kWarning,
      "what %s starts is outside this slice, and has no limits unless it has a gpuslice.io device; "
      "give it one, or make the engine the command of 'gpuslice run'",
      engine);
}

// Takes the items from the one that has `first` to the one that has `last` out of a variable's
// list. It works in place, since Go reads the strings that the process was started with.
bool cut_from_list(const char* variable, char separator, const char* first, const char* last) {
  char* const list = std::getenv(variable);
  char* begin = list != nullptr ? std::strstr(list, first) : nullptr;
  char* end = begin != nullptr ? std::strstr(begin, last) : nullptr;
  if (end == nullptr) return false;
  while (begin != list && begin[-1] != separator && (separator != ':' || begin[-1] != ' ')) --begin;
  end += std::strlen(last);
  if (*end != '\0') {
    ++end;
  } else if (begin != list) {
    --begin;
  }
  std::memmove(begin, end, std::strlen(end) + 1);
  return true;
}

// The words after it are the command's, which may have a -w of its own.
bool is_image(const char* word) {
  ledger::Text<PATH_MAX> inside;
  std::snprintf(inside.data(), inside.size(), "%s/etc", word);
  const std::string_view name = word;
  return name.ends_with(".sif") || name.ends_with(".img") || std::strstr(word, "://") != nullptr ||
         access(inside.data(), F_OK) == 0;
}

// The job's variables give Apptainer the slice's mounts (entry/apptainer.h).
void prepare_apptainer(const char* engine, std::span<char*> arguments) {
  if (!mentions(arguments.subspan(1), {"build", "exec", "run", "shell", "start", "test"})) return;
  // The container has /etc/ld.so.preload instead. musl would refuse to start with this library.
  constexpr const char* kLibrary = "libgpuslice-quota.so";
  while (cut_from_list("LD_PRELOAD", ':', kLibrary, kLibrary)) continue;

  // Apptainer makes no mount points in an image that it opens for writing, and would fail.
  const auto verb =
      std::ranges::find_if(arguments.subspan(1), [](const char* word) { return *word != '-'; });
  const auto image = std::find_if(verb + 1, arguments.end(), is_image);
  const bool is_building = std::string_view(*verb) == "build";
  const bool is_writing =
      is_building || mentions({verb, image}, {"-w", "--writable", "-fw", "-wf"});
  for (const char* variable : {"APPTAINER_BINDPATH", "SINGULARITY_BINDPATH"}) {
    if (is_writing)
      cut_from_list(variable, ',', ":/etc/ld.so.preload:ro", "/run/gpuslice-slice/ledger:rw");
  }
  const char* binds = std::getenv(std::string_view(engine) == "apptainer" ? "APPTAINER_BINDPATH"
                                                                          : "SINGULARITY_BINDPATH");
  const bool has_mounts =
      binds != nullptr && std::strstr(binds, ledger::kContainerSlice) != nullptr;
  if (has_mounts || is_building) return;
  log(Level::kWarning, "the limits of this slice will not hold in %s's container; %s", engine,
      is_writing ? "use --writable-tmpfs or --overlay in place of --writable"
                 : "keep what its BINDPATH variable had when the job started");
}

[[gnu::constructor]] void enter_engine(int count, char** values) {
  const std::span<char*> arguments(values, count);
  if (arguments.empty()) return;
  const char* program = arguments.front();
  for (const char* at = program; *at != '\0'; ++at) {
    if (*at == '/') program = at + 1;
  }
  const bool is_apptainer = is_one_of(program, {"apptainer", "singularity"});
  if (!is_apptainer && !is_one_of(program, {"docker", "docker-compose", "nerdctl", "podman"}))
    return;
  const KeepErrno keep;
  if (slice_directory() == nullptr) return;
  is_apptainer ? prepare_apptainer(program, arguments) : warn_of_container(program, arguments);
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
