#include "ranks/gpus.h"

#include <dlfcn.h>

#include "abi/cuda.h"
#include "abi/cuda_functions.h"
#include "base/cold_start.h"
#include "base/error.h"
#include "base/installation.h"
#include "base/text.h"
#include "client/visibility.h"
#include "mps/site.h"
#include "policy/selection.h"

namespace gpuslice::ranks {
namespace {

constexpr int kVolta = 70;

std::optional<int> devices_of_started_cuda() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return std::nullopt;
  auto* get = reinterpret_cast<decltype(cuDeviceGetCount)*>(dlsym(driver, "cuDeviceGetCount"));
  int count = 0;
  const bool started = get != nullptr && get(&count) == CUDA_SUCCESS;
  dlclose(driver);
  return started ? std::optional(count) : std::nullopt;
}

std::vector<std::string> lines_from(const Command& command) {
  const Outcome outcome = run(command, Deadline(kColdStart));
  if (!outcome.status) {
    throw Error(Code::kTimeout,
                "the NVIDIA driver did not list the GPUs in " + format_duration(kColdStart),
                "check nvidia-smi");
  }
  std::vector<std::string> lines = words(outcome.out, "\n");
  if (lines.empty() && !trim(outcome.err).empty()) {
    throw Error(Code::kNoDriver, std::string(trim(outcome.err)));
  }
  return lines;
}

}  // namespace

bool cuda_has_started() { return devices_of_started_cuda().has_value(); }

int device_count() {
  if (const auto count = devices_of_started_cuda()) return *count;
  // With our environment as it is, the child gets our slice and our daemon's numbering.
  return static_cast<int>(
      lines_from({{installed_program("gpusliced"), "probe"}, Environment::current()}).size());
}

Gpus::Gpus() {
  for (const std::string& line :
       lines_from({{installed_program("gpuslice"), kSurveyCommand}, mps::in_our_slice()})) {
    const std::vector<std::string> fields = words(line);
    if (fields.size() != 4) continue;
    gpu_states_.push_back({.gpu = {fields[0]}, .index = GpuIndex::parse(fields[1]).value_or(-1)});
    if (fields[3] != "-") gpu_states_.back().parent = {fields[3]};
    capabilities_.push_back(parse_integer<int>(fields[2]).value_or(0));
  }
}

std::vector<std::string> Gpus::select(Environment environment,
                                      const std::vector<std::string>& ids) const {
  environment.unset(mps::kPipeVariable);  // A daemon would give the integers another meaning.
  Demand demand{.gpus = ids, .visible_gpus = visible_gpus(environment)};
  if (ids.empty() && demand.visible_gpus) demand.gpus = *demand.visible_gpus;  // in its order
  std::vector<std::string> uuids;
  for (const GpuState* gpu_state : select_gpus(demand, gpu_states_))
    uuids.push_back(gpu_state->gpu.text);
  return uuids;
}

void Gpus::require_capable(const std::vector<std::string>& uuids) const {
  for (std::size_t i = 0; i < gpu_states_.size(); ++i) {
    const int capability = capabilities_[i];
    if (capability == 0 || capability >= kVolta) continue;
    if (std::ranges::count(uuids, gpu_states_[i].gpu.text) == 0) continue;
    throw Error(Code::kMps,
                fmt::format("GPU {} has compute capability {}.{}, and MPS with limits needs 7.0",
                            gpu_states_[i].index, capability / 10, capability % 10),
                "use a Volta or later GPU, or go without MPS");
  }
}

}  // namespace gpuslice::ranks
