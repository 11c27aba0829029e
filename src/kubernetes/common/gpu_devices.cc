#include "kubernetes/common/gpu_devices.h"

#include <nlohmann/json.hpp>
#include "kubernetes/common/offering.h"

#include "base/files.h"
#include "base/text.h"

namespace gpuslice::kubernetes {
namespace {

using Json = nlohmann::json;

constexpr const char* kGpuKind = "k8s.gpuslice.io/gpu";
constexpr const char* kOperatorsKind = "management.nvidia.com/gpu";
constexpr const char* kToolkitsKind = "nvidia.com/gpu";
// Or NVIDIA's runtime would add what the image names, which is usually every GPU.
constexpr const char* kNoMoreGpus = "NVIDIA_VISIBLE_DEVICES=void";

// YAML's reader keeps no types, and a runtime insists on them.
Json spec_as_json(const yaml::Node& node, std::string_view key = {}) {
  using Kind = yaml::Node::Kind;
  constexpr std::string_view kNumbers[] = {"major", "minor",   "fileMode",      "uid",
                                           "gid",   "timeout", "additionalGids"};
  if (node.kind == Kind::kScalar) {
    const auto number = parse_integer<std::int64_t>(node.text);
    return number && std::ranges::count(kNumbers, key) != 0 ? Json(*number) : Json(node.text);
  }
  Json json = node.kind == Kind::kList ? Json::array() : Json::object();
  for (const yaml::Entry& entry : node.entries) {
    if (entry.value->kind == Kind::kNull) continue;
    if (node.kind == Kind::kList) {
      json.push_back(spec_as_json(*entry.value, key));
    } else {
      json[entry.key] = spec_as_json(*entry.value, entry.key);
    }
  }
  return json;
}

std::string kind_of(const yaml::Node& spec) {
  const auto found = std::ranges::find(spec.entries, "kind", &yaml::Entry::key);
  return found != spec.entries.end() ? found->value->text : "";
}

// Null if the spec does not have the GPU.
Json edits_for(const Json& source, const GpuStatus& gpu) {
  const auto edits_of = [&](const std::string& name) {
    for (const Json& device : source.at("devices")) {
      if (device.at("name") == name) return device.at("containerEdits");
    }
    return Json::object();
  };
  if (Json own = edits_of(gpu.uuid.text); !own.empty()) return own;

  const std::vector<std::string> wanted = device_nodes_of(gpu);
  Json nodes = Json::array();
  std::vector<std::string> found;
  for (const Json& device_node : edits_of("all").value("deviceNodes", Json::array())) {
    const auto path = device_node.at("path").get<std::string>();
    if (std::ranges::count(wanted, path) == 0) continue;
    nodes.push_back(device_node);
    found.push_back(path);
  }
  const bool has_its_own =
      gpu.minor && std::ranges::count(found, wanted.back()) != 0 &&
      (!gpu.mig || (!gpu.mig->device_nodes.empty() && gpu.mig->is_among(found)));
  return has_its_own ? Json{{"deviceNodes", nodes}} : Json();
}

Json common_edits(const Json& source) {
  Json edits = source.value("containerEdits", Json::object());
  Json& variables = edits["env"];
  if (std::count(variables.begin(), variables.end(), kNoMoreGpus) == 0) {
    variables.push_back(kNoMoreGpus);
  }
  return edits;
}

}  // namespace

std::string cdi_name_of(const GpuUuid& gpu) { return fmt::format("{}={}", kGpuKind, gpu.text); }

void GpuDevices::look() {
  std::vector<std::string> paths;
  std::string seen;
  for (const std::string& directory :
       {node_.cdi_specs(), node_.host_root + cdi::kStaticDirectory}) {
    for (const std::string& name : list_directory(directory)) {
      const bool is_spec = name.ends_with(".yaml") || name.ends_with(".json");
      if (!is_spec || name.find("gpuslice") != std::string::npos) continue;
      const std::string path = fmt::format("{}/{}", directory, name);
      const auto status = status_of(path);
      if (!status) continue;
      paths.push_back(path);
      seen += fmt::format("{} {} {} {}.{}\n", path, status->st_ino, status->st_size,
                          status->st_mtim.tv_sec, status->st_mtim.tv_nsec);
    }
  }
  if (seen == seen_) return;
  read_source(paths);
  seen_ = std::move(seen);
  nodes_.clear();
}

// The Operator's comes first, since it is written again with each driver and one beside it may not.
void GpuDevices::read_source(const std::vector<std::string>& paths) {
  source_ = nullptr;
  is_under_operator_ = false;
  why_no_source_ = fmt::format(
      "{} has no spec of NVIDIA's to take the driver from; run 'nvidia-ctk cdi generate "
      "--output={}/nvidia.yaml' on the node",
      cdi::kDynamicDirectory, cdi::kDynamicDirectory);
  for (const std::string& path : paths) {
    const auto text = read_file(path, yaml::kLargestFile + 1);
    if (!text || text->find(kToolkitsKind) == std::string::npos) continue;
    try {
      yaml::NodePointer spec = yaml::parse(*text, path);
      const std::string kind = kind_of(*spec);
      if (kind != kOperatorsKind && (kind != kToolkitsKind || source_)) continue;
      source_ = std::move(spec);
      source_path_ = path;
      is_under_operator_ = kind == kOperatorsKind;
    } catch (const Error& error) {
      why_no_source_ = "NVIDIA's CDI spec cannot be read: " + error.cause();
    }
  }
}

void GpuDevices::provide(const std::vector<GpuStatus>& gpus) {
  std::map<GpuUuid, std::vector<std::string>> nodes;
  for (const GpuStatus& gpu : gpus) nodes[gpu.uuid] = device_nodes_of(gpu);
  if (source_ && nodes != nodes_) {
    problems_.clear();
    try {
      const Json source = spec_as_json(*source_);
      Json spec{{"cdiVersion", source.at("cdiVersion")}, {"kind", kGpuKind}};
      spec["containerEdits"] = common_edits(source);
      for (const GpuStatus& gpu : gpus) {
        if (const Json edits = edits_for(source, gpu); !edits.is_null()) {
          spec["devices"].push_back({{"name", gpu.uuid.text}, {"containerEdits", edits}});
        } else {
          problems_[gpu.uuid] = source_path_ + " does not have it; generate that spec again";
        }
      }
      if (spec.contains("devices")) spec_ = spec.dump(2) + "\n";
      nodes_ = std::move(nodes);
    } catch (const Json::exception& error) {
      source_ = nullptr;
      why_no_source_ = fmt::format("{} is not a CDI spec: {}", source_path_, error.what());
    }
  }
  restore();
}

void GpuDevices::restore() const {
  if (!spec_.empty()) provide_cdi_spec(node_.gpu_spec(), spec_);
}

std::string GpuDevices::problem_with(const GpuUuid& gpu) const {
  if (!source_) return why_no_source_;
  const auto found = problems_.find(gpu);
  return found != problems_.end() ? found->second : "";
}

}  // namespace gpuslice::kubernetes
