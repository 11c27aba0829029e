#include "entry/entry.h"

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "entry/apptainer.h"
#include "entry/enclosing.h"
#include "entry/library.h"

namespace gpuslice {
namespace {

constexpr const char* kGpusVariable = "CUDA_VISIBLE_DEVICES";
constexpr const char* kPipeVariable = "CUDA_MPS_PIPE_DIRECTORY";
constexpr const char* kPercentageVariable = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
constexpr const char* kMemoryLimitVariable = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";

std::optional<std::string> when(bool wanted, std::string value) {
  return wanted ? std::optional(std::move(value)) : std::nullopt;
}

std::string appended(const std::string& list, const std::string& item,
                     std::string_view separators) {
  if (std::ranges::count(words(list, separators), item) != 0) return list;
  return list.empty() ? item : list + ":" + item;
}

// Ours goes last: sanitizers insist on being first, and a tracer after ours would be bypassed.
//
// A link can be removed, and the loader would then run the job without the library. So the bare
// name follows it, with a directory to find that in. While the link lasts, the loader takes the
// name for the library that it already has.
std::vector<Assignment> preload_variables(const Environment& inherited) {
  constexpr const char* kSearchVariable = "LD_LIBRARY_PATH";
  const std::string library = preloadable_quota_library();
  const std::string preloads =
      appended(inherited.get(kPreloadVariable).value_or(""), library, kPreloadSeparators);
  const auto directory =
      library != installed_quota_library() ? searchable_library_directory() : std::nullopt;
  if (!directory) return {{kPreloadVariable, preloads}};
  return {
      {kPreloadVariable, appended(preloads, kQuotaLibrary, kPreloadSeparators)},
      {kSearchVariable, appended(inherited.get(kSearchVariable).value_or(""), *directory, ":")}};
}

void append(std::vector<Assignment>& variables, std::vector<Assignment> more) {
  std::ranges::move(more, std::back_inserter(variables));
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
  Entry entry{.variables = preload_variables(inherited)};
  append(entry.variables, {{ledger::kSliceVariable, slice.directory},
                           {kGpusVariable, join(ordinals, ",")},
                           {"CUDA_DEVICE_ORDER", "PCI_BUS_ID"}});
  append(entry.variables, apptainer::bind(slice.directory, inherited));
  // A job that has its GPUs to itself may run an MPS daemon of its own, and keeps its variables.
  if (slice.is_unshared() && slice.mode != Mode::kOverlap) return entry;
  append(entry.variables, mps_variables(slice));
  return entry;
}

Assignment gpus_by_uuid(const Slice& slice) {
  std::vector<std::string> uuids;
  uuids.reserve(slice.grants.size());
  for (const Grant& grant : slice.grants) uuids.push_back(grant.gpu.text);
  return {kGpusVariable, join(uuids, ",")};
}

Entry exit_entry(const Environment& inherited) {
  const std::string preloads = without_library(inherited.get(kPreloadVariable).value_or(""));
  Entry entry{.variables = {{kPreloadVariable, when(!preloads.empty(), preloads)},
                            {ledger::kSliceVariable, std::nullopt},
                            {kPipeVariable, std::nullopt},
                            {kMemoryLimitVariable, std::nullopt}}};
  append(entry.variables, apptainer::unbind(inherited));
  return entry;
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
