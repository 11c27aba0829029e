// A CDI device for each GPU, which gives a container that GPU's device nodes and the driver.
//
// Only NVIDIA's toolkit knows which files and hooks make up the driver, so these devices are cut
// from a spec that it has written: the GPU Operator's, whose one device is all GPUs, or else the
// toolkit's own. They are ours so that their names, which kubelet keeps, do not depend on which.
#pragma once

#include "config/yaml.h"
#include "kubernetes/common/node.h"
#include "protocol/status.h"

namespace gpuslice::kubernetes {

std::string cdi_name_of(const GpuUuid& gpu);

// Not for several threads.
class GpuDevices {
 public:
  explicit GpuDevices(const Node& node) : node_(node) {}

  // Reads NVIDIA's specs again if they have changed, as they do when the driver is upgraded.
  void look();
  bool is_under_operator() const { return is_under_operator_; }

  // Brings our spec up to date. While there is nothing to make it from, it stays as it was, since
  // running pods need it to restart.
  void provide(const std::vector<GpuStatus>& gpus);
  // Writes it again if it has been removed.
  void restore() const;
  // Why a new container could not have that GPU, as of provide(); empty if it could.
  std::string problem_with(const GpuUuid& gpu) const;

 private:
  void read_source(const std::vector<std::string>& paths);

  const Node& node_;
  std::optional<std::string> seen_;  // the names, sizes and times of the files
  yaml::NodePointer source_;
  std::string source_path_;
  bool is_under_operator_ = false;
  std::string why_no_source_;

  std::map<GpuUuid, std::vector<std::string>> nodes_;  // of the GPUs that spec_ was made for
  std::string spec_;
  std::map<GpuUuid, std::string> problems_;
};

}  // namespace gpuslice::kubernetes
