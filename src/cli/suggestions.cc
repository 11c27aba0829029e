#include "cli/suggestions.h"

#include "client/client.h"

namespace gpuslice::cli {
namespace {

Status status_of_running_agent() {
  return Client(StateDirectory::for_client(), StartAgent::kNever).status();
}

}  // namespace

std::vector<std::string> slice_names() {
  std::vector<std::string> names;
  for (const SliceStatus& slice : status_of_running_agent().slices) names.push_back(slice.name);
  return names;
}

std::vector<std::string> gpu_ids() {
  std::vector<std::string> ids;
  for (const GpuStatus& gpu : status_of_running_agent().gpus) {
    ids.insert(ids.end(), {gpu.index.text(), gpu.uuid.text});
  }
  return ids;
}

}  // namespace gpuslice::cli
