#include "mps/site.h"

#include <sys/stat.h>

#include <filesystem>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "entry/entry.h"

namespace gpuslice::mps {
namespace {

constexpr const char* kHowToInstall =
    "install the NVIDIA driver's compute utilities (nvidia-compute-utils on Ubuntu, "
    "nvidia-cuda-mps on Debian), or add its directory to PATH";

std::string search_path() { return variable("PATH").value_or("/usr/local/bin:/usr/bin:/bin"); }

}  // namespace

std::string default_pipe_directory() {
  if (const auto chosen = variable(kPipeVariable)) return absolute_path(*chosen);
  if (const auto state = variable("GPUSLICE_STATE_DIR")) return absolute_path(*state) + "/user-mps";

  // Not XDG_RUNTIME_DIR, which goes at logout, nor TMPDIR, which differs from job to job.
  std::string path = fmt::format("/tmp/gpuslice-mps-{}", geteuid());
  struct stat status {};
  if (lstat(path.c_str(), &status) == 0 && status.st_uid != geteuid()) {
    throw Error(Code::kDenied,
                fmt::format("the MPS pipe directory {} belongs to uid {}", path, status.st_uid),
                fmt::format("set {} to a directory of your own", kPipeVariable));
  }
  return path;
}

std::optional<std::string> find_control_program() {
  return find_program(kControlProgram, search_path());
}

std::string control_program() {
  if (auto found = find_control_program()) return *std::move(found);
  throw Error(Code::kMps, fmt::format("MPS is not installed: {} is not on PATH", kControlProgram),
              kHowToInstall);
}

std::string server_program() {
  const std::string control = control_program();
  std::string places = search_path();
  std::error_code ignored;
  for (const std::string& path : {control, std::filesystem::canonical(control, ignored).string()}) {
    const std::string directory = parent_path(path);
    places += fmt::format(":{}:{}/sbin", directory, parent_path(directory));
  }
  if (auto found = find_program(kServerProgram, places)) return *std::move(found);
  throw Error(Code::kMps,
              fmt::format("MPS is only half installed: {} is neither on PATH nor beside {}",
                          kServerProgram, control),
              kHowToInstall);
}

void put_server_on_path(Environment& daemons) {
  daemons.set("PATH", fmt::format("{}:{}", parent_path(server_program()), search_path()));
}

Environment clean_environment(Environment environment) {
  environment.unset_prefix("CUDA_MPS_");
  environment.unset("CUDA_VISIBLE_DEVICES");
  return exit_entry(environment).applied_to(environment);
}

Environment in_our_slice(Environment environment) {
  return helper_entry(Environment::current()).applied_to(std::move(environment));
}

}  // namespace gpuslice::mps
