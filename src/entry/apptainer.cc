#include "entry/apptainer.h"

#include <array>

#include "base/error.h"
#include "base/text.h"
#include "entry/container.h"

namespace gpuslice::apptainer {
namespace {

// Both engines add these to APPTAINER_BIND or SINGULARITY_BIND, which job scripts like to
// overwrite. Apptainer reads the second only without the first, and warns if the two differ.
constexpr std::array kBindVariables{"APPTAINER_BINDPATH", "SINGULARITY_BINDPATH"};

// What the user has asked for. Ours run from the preload list to the ledger.
std::string own_binds(const Environment& inherited) {
  const std::string list =
      inherited.get(kBindVariables[0]).value_or(inherited.get(kBindVariables[1]).value_or(""));
  std::vector<std::string> items = words(list, ",");
  const auto find = [&](const std::string& ending) {
    return std::ranges::find_if(items, [&](const auto& item) { return item.ends_with(ending); });
  };
  const auto first = find(fmt::format(":{}:ro", kPreloadList));
  const auto last = find(fmt::format(":{}:rw", container_ledger()));
  if (first < last && last != items.end()) items.erase(first, last + 1);
  return join(items, ",");
}

std::vector<Assignment> assign_binds(const std::string& list) {
  const auto value = list.empty() ? std::nullopt : std::optional(list);
  return {{kBindVariables[0], value}, {kBindVariables[1], value}};
}

}  // namespace

// Most jobs start no container, so mounts that cannot be had or spelled fail none. A container
// then gets no library, and the agent tells the job of the escape.
std::vector<Assignment> bind(const std::string& slice_directory, const Environment& inherited) {
  std::vector<Mount> mounts;
  try {
    mounts = slice_mounts(slice_directory);
  } catch (const Error&) {
    return unbind(inherited);
  }
  std::string list = own_binds(inherited);
  for (const Mount& mount : mounts) {
    if (mount.host_path.find_first_of(",:\n") != std::string::npos) return unbind(inherited);
    list += fmt::format("{}{}:{}:{}", list.empty() ? "" : ",", mount.host_path,
                        mount.container_path, mount.read_only ? "ro" : "rw");
  }
  return assign_binds(list);
}

std::vector<Assignment> unbind(const Environment& inherited) {
  const bool has_ours = std::ranges::any_of(kBindVariables, [&](const char* name) {
    return inherited.get(name).value_or("").find(container_ledger()) != std::string::npos;
  });
  return has_ours ? assign_binds(own_binds(inherited)) : std::vector<Assignment>();
}

}  // namespace gpuslice::apptainer
