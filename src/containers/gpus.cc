#include "containers/gpus.h"

#include "base/text.h"

namespace gpuslice::containers {

std::optional<std::vector<std::string>> given_gpus(std::string_view list,
                                                   const std::vector<int>& minors,
                                                   const std::vector<std::string>& nodes,
                                                   const Client& client) {
  // The rest are "all", "void" and the names of CDI devices.
  std::vector<std::string> ids = words(list, ", ");
  std::erase_if(
      ids, [](const std::string& id) { return !GpuIndex::parse(id) && !GpuUuid::has_prefix(id); });
  if (ids.empty() && minors.empty()) return std::nullopt;

  std::vector<std::string> uuids;
  for (const GpuStatus& gpu : client.status().gpus) {
    const auto names_it = [&](const std::string& id) {
      return id == fmt::format("{}", gpu.index) || gpu.uuid.text.starts_with(id);
    };
    const bool has_its_nodes =
        std::ranges::count(minors, gpu.minor) != 0 && (!gpu.mig || gpu.mig->is_among(nodes));
    if ((ids.empty() || std::ranges::any_of(ids, names_it)) && (minors.empty() || has_its_nodes)) {
      uuids.push_back(gpu.uuid.text);
    }
  }
  if (uuids.empty()) {
    throw Error(Code::kNotFound, "the agent has none of the GPUs that the container is given",
                "give it all of them, as with --gpus all");
  }
  return uuids;
}

}  // namespace gpuslice::containers
