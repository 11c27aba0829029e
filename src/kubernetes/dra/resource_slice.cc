#include "kubernetes/dra/resource_slice.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "base/utf8.h"

namespace gpuslice::kubernetes::dra {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kLongestObjectName = 253;
constexpr std::size_t kLongestAttribute = 64;
constexpr int kFirstMendedMinor = 35;
constexpr int kMostDevicesInClaim = 32;

std::string in_mib(Bytes memory) { return fmt::format("{}Mi", memory / kMiB); }

// "8.0" or "535.104.05" as a semantic version, which has three numbers and no leading zeros.
std::optional<std::string> semantic(const std::string& version) {
  std::vector<std::string> parts = split(version, '.');
  parts.resize(3, "0");
  for (std::string& part : parts) {
    const auto number = parse_integer<unsigned>(part);
    if (!number) return std::nullopt;
    part = std::to_string(*number);
  }
  return join(parts, ".");
}

// As NVIDIA's driver spells them.
const char* architecture_of(const std::string& capability) {
  static const std::map<std::string, const char*> kArchitectures{
      {"3", "Kepler"},       {"5", "Maxwell"},      {"6", "Pascal"},         {"7", "Volta"},
      {"7.5", "Turing"},     {"8", "Ampere"},       {"8.9", "Ada Lovelace"}, {"9", "Hopper"},
      {"10.0", "Blackwell"}, {"10.1", "Blackwell"}, {"10.3", "Blackwell"},   {"11", "Blackwell"},
      {"12", "Blackwell"}};
  auto found = kArchitectures.find(capability);
  if (found == kArchitectures.end())
    found = kArchitectures.find(capability.substr(0, capability.find('.')));
  return found != kArchitectures.end() ? found->second : "Unknown";
}

// The names are those of NVIDIA's driver, so that a selector needs only another domain.
Json attributes_of(const GpuStatus& gpu) {
  Json attributes;
  const auto add_text = [&](const char* name, const std::string& text) {
    attributes[name]["string"] = first_bytes(text, kLongestAttribute);
  };
  const auto add_version = [&](const char* name, const std::optional<std::string>& version) {
    if (const auto text = semantic(version.value_or(""))) attributes[name]["version"] = *text;
  };
  add_text("type", gpu.mig ? "mig" : "gpu");
  if (gpu.mig) {
    add_text("profile", gpu.mig->profile);
    add_text("parentUUID", gpu.mig->parent.text);
  }
  add_text("uuid", gpu.uuid.text);
  add_text("productName", gpu.name);
  add_text("architecture", architecture_of(gpu.compute_capability.value_or("")));
  add_version("cudaComputeCapability", gpu.compute_capability);
  add_version("driverVersion", gpu.driver_version);
  add_version("cudaDriverVersion", gpu.cuda_version);
  if (gpu.pci_bus_id) add_text("resource.kubernetes.io/pciBusID", *gpu.pci_bus_id);
  return attributes;
}

// A request is charged the default of each capacity that it does not name.
Json device_for(const GpuOffer& offer) {
  const auto range = [](const std::string& value, const std::string& usual,
                        const std::string& least, const char* step) {
    return Json{
        {"value", value},
        {"requestPolicy", {{"default", usual}, {"validRange", {{"min", least}, {"step", step}}}}}};
  };
  const Json capacity{
      {"memory",
       range(in_mib(offer.memory), in_mib(offer.whole_memory), in_mib(kLeastMemory), "1Mi")},
      {"compute", range(std::to_string(offer.percent), "0", "0", "1")},
      {"slices",
       {{"value", std::to_string(offer.shares)},
        {"requestPolicy", {{"default", "1"}, {"validValues", Json::array({"1"})}}}}}};
  Json attributes = attributes_of(offer.gpu);
  attributes["mps"]["bool"] = offer.has_mps;
  return {{"name", lower_case(offer.gpu.uuid.text)},
          {"allowMultipleAllocations", true},
          {"attributes", attributes},
          {"capacity", capacity}};
}

// Before 1.35, the scheduler checks the capacity of the Nth device of a request a second time, and
// then looks at the Nth device of the slice (kubernetes#133705). If that one is full, the node's
// other GPUs are never used. If there is none, the scheduler panics, and again at each restart. So
// the slice begins with a device for every possible N, which has room for anything and which the
// DeviceClass leaves out.
Json padding_devices() {
  const Json plenty{{"value", "1Pi"}};
  Json devices = Json::array();
  for (int number = 0; number < kMostDevicesInClaim; ++number) {
    devices.push_back(
        {{"name", fmt::format("padding-{}", number)},
         {"allowMultipleAllocations", true},
         {"attributes", {{"type", {{"string", "padding"}}}}},
         {"capacity", {{"memory", plenty}, {"compute", plenty}, {"slices", plenty}}}});
  }
  return devices;
}

}  // namespace

std::string Pool::slice_name() const {
  const std::string name = fmt::format("{}-{}", node, kDriverName);
  return name.size() <= kLongestObjectName ? name : fmt::format("{}-{}", node_uid, kDriverName);
}

std::string resource_slice(const Pool& pool, const std::vector<GpuOffer>& offers) {
  Json devices = Json::array();
  for (const GpuOffer& offer : offers) {
    if (!offer.problem.empty()) continue;
    if (devices.empty() && pool.kubernetes_minor < kFirstMendedMinor) devices = padding_devices();
    devices.push_back(device_for(offer));
  }
  const Json owner{{"apiVersion", "v1"},
                   {"kind", "Node"},
                   {"name", pool.node},
                   {"uid", pool.node_uid},
                   {"controller", true}};
  // Generations tell a pool's old slices from its new ones, and one slice changes all at once.
  const Json slice{
      {"apiVersion", "resource.k8s.io/v1"},
      {"kind", "ResourceSlice"},
      {"metadata", {{"name", pool.slice_name()}, {"ownerReferences", Json::array({owner})}}},
      {"spec",
       {{"driver", kDriverName},
        {"nodeName", pool.node},
        {"pool", {{"name", pool.node}, {"generation", 1}, {"resourceSliceCount", 1}}},
        {"devices", devices}}}};
  return slice.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::optional<GpuUuid> gpu_named(const std::string& device) {
  if (device.starts_with("mig-")) return GpuUuid{"MIG" + device.substr(3)};
  if (!device.starts_with("gpu-")) return std::nullopt;
  return GpuUuid{"GPU" + device.substr(3)};
}

}  // namespace gpuslice::kubernetes::dra
