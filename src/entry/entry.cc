#include "entry/entry.h"

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "entry/enclosing.h"
#include "entry/library.h"

namespace gpuslice {
namespace {

constexpr const char* kPipeVariable = "CUDA_MPS_PIPE_DIRECTORY";
constexpr const char* kPercentageVariable = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
constexpr const char* kMemoryLimitVariable = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";

std::optional<std::string> when(bool wanted, std::string value) {
  return wanted ? std::optional(std::move(value)) : std::nullopt;
}

// Ours goes last: sanitizers insist on being first, and a tracer after ours would be bypassed.
std::string with_library(const std::string& preloads, const std::string& library) {
  if (std::ranges::count(words(preloads, kPreloadSeparators), library) != 0) return preloads;
  return preloads.empty() ? library : preloads + ":" + library;
}

std::string without_library(const std::string& preloads) {
  std::vector<std::string> libraries = words(preloads, kPreloadSeparators);
  std::erase_if(libraries, [](const std::string& library) {
    return base_name(library).starts_with(kQuotaLibrary);
  });
  return join(libraries, ":");
}

}  // namespace

Environment Entry::applied_to(Environment environment) const {
  for (const auto& [name, value] : variables) {
    value ? environment.set(name, *value) : environment.unset(name);
  }
  return environment;
}

Entry process_entry(const Slice& slice, const Environment& inherited) {
  std::vector<std::string> ordinals;
  while (ordinals.size() < slice.grants.size()) ordinals.push_back(std::to_string(ordinals.size()));
  const std::string preloads = inherited.get(kPreloadVariable).value_or("");
  Entry entry{.variables = {{kPreloadVariable, with_library(preloads, preloadable_quota_library())},
                            {ledger::kSliceVariable, slice.directory},
                            {"CUDA_VISIBLE_DEVICES", join(ordinals, ",")},
                            {"CUDA_DEVICE_ORDER", "PCI_BUS_ID"}}};
  // A job that has its GPUs to itself may run an MPS daemon of its own, and keeps its variables.
  if (slice.is_unshared() && slice.mode != Mode::kOverlap) return entry;
  std::ranges::move(mps_variables(slice), std::back_inserter(entry.variables));
  return entry;
}

Entry exit_entry(const Environment& inherited) {
  const std::string preloads = without_library(inherited.get(kPreloadVariable).value_or(""));
  return {.variables = {{kPreloadVariable, when(!preloads.empty(), preloads)},
                        {ledger::kSliceVariable, std::nullopt},
                        {kPipeVariable, std::nullopt},
                        {kMemoryLimitVariable, std::nullopt}}};
}

Entry helper_entry(const Environment& inside) {
  const auto slice = slice_named_in(inside);
  const std::string preloads = inside.get(kPreloadVariable).value_or("");
  if (!slice || preloads.empty()) return {};
  return {.variables = {{kPreloadVariable, preloads}, {ledger::kSliceVariable, slice}}};
}

std::vector<Assignment> mps_variables(const Slice& slice) {
  std::vector<std::string> limits;
  limits.reserve(slice.grants.size());
  for (const Grant& grant : slice.grants) {
    limits.push_back(fmt::format("{}={}M", limits.size(), std::max<Bytes>(grant.memory / kMiB, 1)));
  }
  const bool overlap = slice.mode == Mode::kOverlap;
  const int percentage = slice.launch_percentage;
  return {{kPipeVariable, when(overlap, slice.mps_pipe_directory)},
          {kPercentageVariable, when(percentage > 0, std::to_string(percentage))},
          // The quota library enforces the cap. This holds a process that has lost the library.
          {kMemoryLimitVariable, when(overlap && slice.enforced(), join(limits, ","))}};
}

}  // namespace gpuslice
