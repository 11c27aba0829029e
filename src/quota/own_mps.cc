#include "quota/own_mps.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "quota/log.h"
#include "quota/mps.h"
#include "quota/source.h"

namespace gpuslice::quota {
namespace {

std::span<const ledger::GpuTerms> gpus_of(const ledger::Terms& terms) {
  return {terms.gpus.data(), terms.gpu_count};
}

// Another process's variables, as they were when it started.
class ProcessEnvironment {
 public:
  explicit ProcessEnvironment(pid_t pid) {
    ledger::Text<32> path;
    std::snprintf(path.data(), path.size(), "/proc/%d/environ", pid);
    const int fd = open(path.data(), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    for (ssize_t count = 1; count > 0 && size_ + 1 < block_.size();) {
      count = read(fd, block_.begin() + size_, block_.size() - size_ - 1);
      size_ += std::max<ssize_t>(count, 0);
    }
    close(fd);
  }

  bool was_read() const { return size_ != 0; }

  const char* get(std::string_view name) const {
    for (const char* entry = block_.begin(); entry < block_.begin() + size_;
         entry += std::strlen(entry) + 1) {
      if (std::string_view(entry).starts_with(name) && entry[name.size()] == '=') {
        return entry + name.size() + 1;
      }
    }
    return nullptr;
  }

 private:
  Buffer<char> block_{std::size_t{1} << 20};
  std::size_t size_ = 0;
};

// Nothing unless the daemon that this process would attach to was started in its slice.
std::optional<Selection> gpus_of_own_daemon(const ledger::Terms& terms) {
  const char* directory = std::getenv(kPipeDirectory);
  const std::optional<pid_t> pid =
      find_daemon(directory != nullptr ? directory : "/tmp/nvidia-mps");
  if (!pid) return std::nullopt;
  const ProcessEnvironment daemon(*pid);
  const auto text = [](const char* value) { return value != nullptr ? value : ""; };
  if (!daemon.was_read() || std::strcmp(text(daemon.get(ledger::kSliceVariable)),
                                        text(std::getenv(ledger::kSliceVariable))) != 0) {
    return std::nullopt;
  }
  return select_gpus(daemon.get(kVisibleDevices), gpus_of(terms));
}

void say_not_used(const ledger::Terms& terms) {
  log(Level::kWarning,
      "slice \"%s\": the job's own MPS daemon is not used, and limits set in it do not apply; %s",
      terms.name.data(),
      terms.mode == ledger::Mode::kOverlap
          ? "the job is a client of gpuslice's daemon, which it must not stop or change"
          : "ask for a whole GPU to run your own, or use --mode overlap");
}

bool starts_a_daemon(std::span<char*> arguments) {
  const auto is_daemon_flag = [](std::string_view word) { return word == "-d" || word == "-f"; };
  return !arguments.empty() &&
         std::string_view(arguments.front()).ends_with("nvidia-cuda-mps-control") &&
         std::ranges::any_of(arguments, is_daemon_flag);
}

// The job numbers its GPUs from 0, which only our cuInit translates. NVIDIA's server starts the
// driver through a private table (535 and 550), so to it 0 would be the machine's first GPU, and
// perhaps another job's. It inherits the daemon's variables, so these name the GPUs by UUID.
[[gnu::constructor]] void keep_daemon_in_slice(int count, char** arguments) {
  if (!starts_a_daemon({arguments, static_cast<std::size_t>(count)})) return;
  const KeepErrno keep;
  ledger::Terms terms{};
  CUresult result = source.open();
  if (result == CUDA_SUCCESS && source.origin() != Origin::kSlice) return;
  if (result == CUDA_SUCCESS) result = source.read_terms(terms);
  if (result != CUDA_SUCCESS) terms.gpu_count = 0;  // It has been explained.
  static constinit Entry devices{};
  write_visible_devices(terms, select_gpus(std::getenv(kVisibleDevices), gpus_of(terms)), devices);
  putenv(devices.data());
  if (result == CUDA_SUCCESS && !terms.allows_own_mps()) say_not_used(terms);
}

}  // namespace

Selection select_own_gpus(const ledger::Terms& terms) {
  const char* visible = std::getenv(kVisibleDevices);
  const auto daemons = terms.allows_own_mps() ? gpus_of_own_daemon(terms) : std::nullopt;
  if (!daemons) return select_gpus(visible, gpus_of(terms));
  std::array<ledger::GpuTerms, ledger::kMaxGpus> offered{};
  for (std::size_t i = 0; i < daemons->count; ++i) offered[i] = terms.gpus[daemons->indices[i]];
  Selection selection = select_gpus(visible, {offered.data(), daemons->count});
  for (std::size_t& index : selection.indices) index = daemons->indices[index];
  return selection;
}

void warn_of_unused_daemon(const ledger::Terms& terms) {
  const char* directory = std::getenv(kPipeDirectory);
  if (directory == nullptr || terms.allows_own_mps()) return;
  const std::optional<pid_t> named = find_daemon(directory);
  const bool overlap = terms.mode == ledger::Mode::kOverlap;
  if (named && !(overlap && named == find_daemon(terms.mps_pipe_directory.data()))) {
    say_not_used(terms);
  }
}

}  // namespace gpuslice::quota
