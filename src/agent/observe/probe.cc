#include "agent/observe/probe.h"

#include "base/cold_start.h"
#include "base/error.h"
#include "base/installation.h"
#include "base/text.h"
#include "mps/site.h"
#include "nvidia/driver.h"

namespace gpuslice {
namespace {

constexpr Bytes kServerAndContext = 1536 * kMiB;

Bytes ungranted(const GpuState& gpu_state) {
  return gpu_state.usable - gpu_state.sum(&Tenant::memory);
}

}  // namespace

void run_probe(const std::vector<GpuUuid>& gpus, const std::optional<std::string>& pipe_directory,
               const std::optional<Credentials>& account) {
  std::vector<std::string> uuids;
  uuids.reserve(gpus.size());
  for (const GpuUuid& gpu : gpus) uuids.push_back(gpu.text);
  Command probe{
      {installed_program("gpusliced"), "probe", "--contexts"}, mps::clean_environment(), account};
  probe.environment.set("CUDA_VISIBLE_DEVICES", join(uuids, ","));
  probe.environment.set(mps::kPipeVariable, pipe_directory.value_or("/dev/null"));

  const Milliseconds timeout = kColdStart + 2s * gpus.size();
  const Outcome outcome = run(probe, Deadline(timeout));
  if (!outcome.status) {
    throw Error(Code::kTimeout,
                fmt::format("a test client got no answer in {}", format_duration(timeout)));
  }
  if (outcome.status != 0) {
    throw Error(Code::kGpuFault, fmt::format("a test client failed: {}", trim(outcome.err)));
  }
  if (words(outcome.out) != uuids) {
    throw Error(Code::kGpuFault, fmt::format("a test client was shown [{}], and not [{}]",
                                             join(words(outcome.out), " "), join(uuids, " ")));
  }
}

bool has_room_for_probe(const GpuState& gpu_state) {
  return gpu_state.tenants.empty() ||
         (ungranted(gpu_state) >= kServerAndContext &&
          gpu_state.sum(&Tenant::processes) < gpu_state.mps_client_limit);
}

bool is_too_soon_for_probe(const GpuState& gpu_state) {
  return gpu_state.draining > 0 && ungranted(gpu_state) - gpu_state.draining < kServerAndContext;
}

int probe_main(bool make_contexts) {
  try {
    for (const GpuUuid& gpu : nvidia::cuda_devices(make_contexts)) fmt::print("{}\n", gpu.text);
    return 0;
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());  // Bare, since the parent quotes it.
    return 1;
  }
}

}  // namespace gpuslice
