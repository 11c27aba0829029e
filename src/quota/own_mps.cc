#include "quota/own_mps.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "quota/log.h"
#include "quota/mps.h"
#include "quota/mps_commands.h"
#include "quota/source.h"

namespace gpuslice::quota {
namespace {

constexpr const char* kNvidiasDirectory = "/tmp/nvidia-mps";
constexpr std::size_t kLongestDirectory = 87;  // that MPS can make its sockets in

std::span<const ledger::GpuTerms> gpus_of(const ledger::Terms& terms) {
  return {terms.gpus.data(), terms.gpu_count};
}

// One of another process's files in /proc, as entries that each end in `separator`.
class ProcessFile {
 public:
  ProcessFile(pid_t pid, const char* name, char separator) {
    ledger::Text<32> path;
    std::snprintf(path.data(), path.size(), "/proc/%d/%s", pid, name);
    const int fd = open(path.data(), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    for (ssize_t count = 1; count > 0 && size_ + 1 < block_.size();) {
      count = read(fd, block_.begin() + size_, block_.size() - size_ - 1);
      size_ += std::max<ssize_t>(count, 0);
    }
    close(fd);
    std::replace(block_.begin(), block_.begin() + size_, separator, '\0');
  }

  bool was_read() const { return size_ != 0; }

  // What follows the name and `sign`, or null.
  const char* get(std::string_view name, char sign = '=') const {
    for (const char* entry = block_.begin(); entry < block_.begin() + size_;
         entry += std::strlen(entry) + 1) {
      if (std::string_view(entry).starts_with(name) && entry[name.size()] == sign) {
        return entry + name.size() + 1;
      }
    }
    return nullptr;
  }

 private:
  Buffer<char> block_{std::size_t{1} << 20};
  std::size_t size_ = 0;
};

ProcessFile environment_of(pid_t pid) { return {pid, "environ", '\0'}; }

std::string_view text(const char* value) { return value != nullptr ? value : ""; }

// NVIDIA has one default directory for the whole machine, and a daemon there captures every program
// that names no other. So a job's default is a directory in its slice. Null if that is too long.
const char* private_directory() {
  static constinit ledger::Text<PATH_MAX> path{};
  path = source.path_in_slice(ledger::kOwnMpsDirectory);
  return std::strlen(path.data()) <= kLongestDirectory ? path.data() : nullptr;
}

bool names_a_directory() { return !text(std::getenv(kPipeDirectory)).empty(); }

// The job's default, if this process names no directory and a daemon has been started there.
const char* implied_directory() {
  const char* directory = names_a_directory() ? nullptr : private_directory();
  if (directory == nullptr) return nullptr;
  ledger::Text<kLongestDirectory + sizeof "/control_lock"> lock;
  std::snprintf(lock.data(), lock.size(), "%s/control_lock", directory);
  return access(lock.data(), F_OK) == 0 ? directory : nullptr;
}

// Where this process expects its daemon.
const char* meant_directory() {
  if (names_a_directory()) return std::getenv(kPipeDirectory);
  const char* implied = implied_directory();
  return implied != nullptr ? implied : kNvidiasDirectory;
}

void set_directory(const char* directory) {
  static constinit Entry entry{};
  std::snprintf(entry.data(), entry.size(), "%s=%s", kPipeDirectory, directory);
  putenv(entry.data());
}

enum class Owner { kThisJob, kAnotherJob, kNoJob };

Owner owner_of(pid_t daemon) {
  const ProcessFile environment = environment_of(daemon);
  if (environment.was_read()) {
    const std::string_view slice = text(environment.get(ledger::kSliceVariable));
    if (slice == text(std::getenv(ledger::kSliceVariable))) return Owner::kThisJob;
    return slice.empty() ? Owner::kNoJob : Owner::kAnotherJob;
  }
  // Of other users' daemons only root's would serve us, and that is usually the site's.
  const ProcessFile status(daemon, "status", '\n');
  const char* uids = status.get("Uid", ':');
  return uids == nullptr || text(uids).starts_with("\t0\t") ? Owner::kNoJob : Owner::kAnotherJob;
}

bool has_anothers_daemon(const char* directory) {
  const std::optional<pid_t> daemon = find_daemon(directory);
  return daemon && owner_of(*daemon) == Owner::kAnotherJob;
}

bool has_agents_daemon(const char* directory, const ledger::Terms& terms) {
  if (terms.mode != ledger::Mode::kOverlap) return false;
  const char* agents = terms.mps_pipe_directory.data();
  const std::optional<pid_t> daemon = find_daemon(directory);
  return std::strcmp(directory, agents) == 0 || (daemon && daemon == find_daemon(agents));
}

// Nothing unless the daemon that this process would attach to was started in its slice.
std::optional<Selection> gpus_of_own_daemon(const ledger::Terms& terms) {
  const std::optional<pid_t> daemon = find_daemon(meant_directory());
  if (!daemon || owner_of(*daemon) != Owner::kThisJob) return std::nullopt;
  return select_gpus(environment_of(*daemon).get(kVisibleDevices), gpus_of(terms));
}

void say_not_used(const ledger::Terms& terms) {
  log(Level::kWarning,
      "slice \"%s\": the job's own MPS daemon is not used, and limits set in it do not apply; %s",
      terms.name.data(),
      terms.mode == ledger::Mode::kOverlap
          ? "the job is a client of gpuslice's daemon, which it must not stop or change"
          : "ask for a whole GPU to run your own, or use --mode overlap");
}

// The job numbers its GPUs from 0, which only our cuInit translates. NVIDIA's server starts the
// driver through a private table (535 and 550), so to it 0 would be the machine's first GPU, and
// perhaps another job's. It inherits the daemon's variables, so these name the GPUs by UUID.
void keep_daemon_in_slice(const ledger::Terms& terms) {
  static constinit Entry devices{};
  write_visible_devices(terms, select_gpus(std::getenv(kVisibleDevices), gpus_of(terms)), devices);
  putenv(devices.data());
  if (terms.gpu_count == 0) return;
  if (!terms.allows_own_mps()) say_not_used(terms);
  // If the script has emptied that directory first, a second daemon would start in it.
  if (has_agents_daemon(meant_directory(), terms)) _exit(0);
  if (const char* directory = names_a_directory() ? nullptr : private_directory()) {
    mkdir(directory, 0755);
    if (access(directory, W_OK) == 0) set_directory(directory);
  }
}

void keep_front_end_in_slice(const ledger::Terms& terms, std::span<char*> arguments) {
  if (const char* implied = implied_directory()) set_directory(implied);
  if (has_agents_daemon(meant_directory(), terms)) {
    withhold_changes(arguments, "gpuslice's, and serves other jobs too");
  } else if (has_anothers_daemon(meant_directory())) {
    withhold_changes(arguments, "another job's");
  }
}

[[gnu::constructor]] void enter_control_program(int count, char** values) {
  const std::span<char*> arguments(values, count);
  if (arguments.empty() || !text(arguments.front()).ends_with("nvidia-cuda-mps-control")) return;
  const auto is_daemon_flag = [](std::string_view word) { return word == "-d" || word == "-f"; };
  const bool has_flags = count > 1 && *arguments[1] == '-';  // and not a command, with its own
  const bool is_daemon = has_flags && std::ranges::any_of(arguments, is_daemon_flag);
  if (has_flags && !is_daemon) return;

  const KeepErrno keep;
  ledger::Terms terms{};
  CUresult result = source.open();
  if (result == CUDA_SUCCESS && source.origin() != Origin::kSlice) return;
  if (result == CUDA_SUCCESS) result = source.read_terms(terms);
  if (result != CUDA_SUCCESS) terms.gpu_count = 0;  // It has been explained.
  if (is_daemon) {
    keep_daemon_in_slice(terms);
  } else if (result == CUDA_SUCCESS) {
    keep_front_end_in_slice(terms, arguments);
  } else if (names_a_directory()) {  // The slice has ended, or its ledger is gone.
    const std::optional<pid_t> daemon = find_daemon(meant_directory());
    if (daemon && owner_of(*daemon) != Owner::kThisJob)
      withhold_changes(arguments, "not this job's");
  }
}

// Many programs go on in silence on the CPU. An empty entry or -1 is the usual way to ask for that.
void warn_of_missing_gpu(const char* visible, const Selection& selection,
                         const ledger::Terms& terms) {
  static constinit std::atomic<bool> has_warned = false;
  if (visible == nullptr || source.origin() != Origin::kSlice) return;
  const char* rest = visible;
  for (std::size_t taken = 0; taken < selection.count; ++taken) {
    rest += std::strcspn(rest, ",");
    rest += *rest == ',' ? 1 : 0;
  }
  rest += std::strspn(rest, " ");
  const bool names_a_gpu =
      (*rest >= '0' && *rest <= '9') || std::string_view(rest).starts_with("GPU-");
  if (!names_a_gpu || has_warned.exchange(true)) return;
  log(Level::kWarning,
      "%s=%s names a GPU that slice \"%s\" lacks, so this process sees %zu of the slice's %u; they "
      "are numbered from 0, and --gpu chooses which they are",
      kVisibleDevices, visible, terms.name.data(), selection.count, terms.gpu_count);
}

}  // namespace

Selection select_own_gpus(const ledger::Terms& terms) {
  const char* visible = std::getenv(kVisibleDevices);
  const auto daemons = terms.allows_own_mps() ? gpus_of_own_daemon(terms) : std::nullopt;
  if (!daemons) {
    const Selection selection = select_gpus(visible, gpus_of(terms));
    warn_of_missing_gpu(visible, selection, terms);
    return selection;
  }
  std::array<ledger::GpuTerms, ledger::kMaxGpus> offered{};
  for (std::size_t i = 0; i < daemons->count; ++i) offered[i] = terms.gpus[daemons->indices[i]];
  Selection selection = select_gpus(visible, {offered.data(), daemons->count});
  for (std::size_t& index : selection.indices) index = daemons->indices[index];
  return selection;
}

const char* choose_pipe_directory(const ledger::Terms& terms) {
  const char* meant = meant_directory();
  if (!terms.allows_own_mps()) {
    const bool has_chosen = names_a_directory() || implied_directory() != nullptr;
    if (has_chosen && find_daemon(meant) && !has_agents_daemon(meant, terms)) say_not_used(terms);
    return terms.mode == ledger::Mode::kOverlap ? terms.mps_pipe_directory.data() : kNoDaemon;
  }
  if (!has_anothers_daemon(meant)) return implied_directory();
  if (names_a_directory()) {
    log(Level::kWarning,
        "slice \"%s\": the MPS daemon in %s is another job's, so this process runs without MPS; "
        "give each job its own %s, or leave that unset",
        terms.name.data(), meant, kPipeDirectory);
  }
  return kNoDaemon;
}

}  // namespace gpuslice::quota
