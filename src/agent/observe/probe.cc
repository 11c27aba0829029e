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

// What it printed, as words.
std::vector<std::string> ask_probe(const char* flag, const std::vector<std::string>& uuids,
                                   const std::optional<std::string>& pipe_directory,
                                   const std::optional<Credentials>& account) {
  Command probe{{installed_program("gpusliced"), "probe", flag}, mps::clean_environment(), account};
  probe.environment.set("CUDA_VISIBLE_DEVICES", join(uuids, ","));
  probe.environment.set(mps::kPipeVariable, pipe_directory.value_or("/dev/null"));

  const Milliseconds timeout = kColdStart + 2s * uuids.size();
  const Outcome outcome = run(probe, Deadline(timeout));
  if (!outcome.status) {
    throw Error(Code::kTimeout,
                fmt::format("a test client got no answer in {}", format_duration(timeout)));
  }
  if (outcome.status != 0) {
    throw Error(Code::kGpuFault, fmt::format("a test client failed: {}", trim(outcome.err)));
  }
  return words(outcome.out);
}

}  // namespace

void run_probe(const std::vector<GpuUuid>& gpus, const std::optional<std::string>& pipe_directory,
               const std::optional<Credentials>& account) {
  std::vector<std::string> uuids;
  uuids.reserve(gpus.size());
  for (const GpuUuid& gpu : gpus) uuids.push_back(gpu.text);
  const std::vector<std::string> shown = ask_probe("--contexts", uuids, pipe_directory, account);
  const auto is_it = [](const std::string& text, const GpuUuid& gpu) {
    return GpuUuid{text}.digits() == gpu.digits();
  };
  if (!std::ranges::equal(shown, gpus, is_it)) {
    throw Error(Code::kGpuFault, fmt::format("a test client was shown [{}], and not [{}]",
                                             join(shown, " "), join(uuids, " ")));
  }
}

Bytes probe_size(const GpuUuid& gpu) {
  const auto size = parse_integer<Bytes>(join(ask_probe("--sizes", {gpu.text}, {}, {}), " "));
  if (size && *size > 0) return *size;
  throw Error(Code::kGpuFault, "neither NVML nor CUDA gives its size");
}

bool has_room_for_probe(const GpuState& gpu_state) {
  return gpu_state.tenants.empty() ||
         (ungranted(gpu_state) >= kServerAndContext &&
          gpu_state.sum(&Tenant::processes) < gpu_state.mps_client_limit);
}

bool is_too_soon_for_probe(const GpuState& gpu_state) {
  return gpu_state.draining > 0 && ungranted(gpu_state) - gpu_state.draining < kServerAndContext;
}

int probe_main(bool make_contexts, bool print_sizes) {
  try {
    for (const auto& [uuid, size] : nvidia::cuda_devices(make_contexts)) {
      fmt::print("{}\n", print_sizes ? std::to_string(size) : uuid.text);
    }
    return 0;
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());  // Bare, since the parent quotes it.
    return 1;
  }
}

}  // namespace gpuslice
