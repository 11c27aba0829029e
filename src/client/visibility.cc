#include "client/visibility.h"

#include "base/cold_start.h"
#include "base/error.h"
#include "base/gpu_uuid.h"
#include "base/installation.h"
#include "base/spawn.h"
#include "base/text.h"
#include "mps/site.h"

namespace gpuslice {

std::optional<std::vector<std::string>> visible_gpus(const Environment& source) {
  const auto setting = source.get("CUDA_VISIBLE_DEVICES");
  if (!setting) return std::nullopt;
  std::vector<std::string> entries = words(*setting, ", ");
  if (std::all_of(entries.begin(), entries.end(), GpuUuid::has_prefix)) return entries;

  Command probe{{installed_program("gpusliced"), "probe"}, mps::in_our_slice()};
  probe.environment.set("CUDA_VISIBLE_DEVICES", *setting);
  if (const auto order = source.get("CUDA_DEVICE_ORDER")) {
    probe.environment.set("CUDA_DEVICE_ORDER", *order);
  }
  // An MPS daemon numbers GPUs in its own way. If the caller has named one, its integers are in
  // that numbering. If not, the probe must not attach to a daemon that happens to be running.
  probe.environment.set(mps::kPipeVariable, source.get(mps::kPipeVariable).value_or("/dev/null"));
  const Outcome outcome = run(probe, Deadline(kColdStart));
  if (outcome.status != 0) {
    throw Error(
        Code::kNoDriver,
        fmt::format("cannot tell which GPUs CUDA_VISIBLE_DEVICES={} means: {}", printable(*setting),
                    outcome.status ? trim(outcome.err) : "the driver does not answer"));
  }
  return words(outcome.out);
}

}  // namespace gpuslice
