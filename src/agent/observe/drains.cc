#include "agent/observe/drains.h"

#include "base/files.h"
#include "protocol/json.h"
#include "protocol/state_directory.h"

namespace gpuslice {

Drains::Drains(std::string directory, const Configurator& config)
    : directory_(std::move(directory)),
      config_(config),
      journal_(directory_ + StateDirectory::kDrainsFile, [this] { return whole(); }) {
  journal_.replay([this](std::string_view line) {
    const auto record = protocol::decode<protocol::DrainRecord>(line);
    reasons_[record.gpu] = record.reason;
  });
}

void Drains::set(const GpuUuid& gpu, const std::optional<std::string>& reason) {
  make_directory(directory_, 0700);
  auto before = reasons_;
  reasons_.erase(gpu);
  if (reason) reasons_[gpu] = *reason;
  try {
    journal_.replace();
    journal_.restore();
  } catch (...) {
    reasons_ = std::move(before);
    throw;
  }
}

// The target, since applying a configuration must not start MPS on a GPU that it leaves out.
void Drains::describe(GpuState& gpu_state) const {
  const std::set<std::string>& excluded = config_.target().excluded_gpus;
  gpu_state.is_excluded =
      std::ranges::any_of(names_of(gpu_state.gpu, gpu_state.index, gpu_state.parent),
                          [&](const std::string& name) { return excluded.contains(name); });
  if (gpu_state.is_excluded) {
    gpu_state.drained = "the configuration leaves it out";
  } else if (const auto found = reasons_.find(gpu_state.gpu); found != reasons_.end()) {
    gpu_state.drained = found->second;
  } else if (gpu_state.parent && has(*gpu_state.parent)) {
    gpu_state.drained = reasons_.at(*gpu_state.parent);
  }
}

std::string Drains::whole() const {
  std::string text;
  for (const auto& [gpu, reason] : reasons_)
    text += protocol::encode(protocol::DrainRecord{gpu, reason});
  return text;
}

}  // namespace gpuslice
