#include "config/nvidia_plugin.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace gpuslice::nvidia_plugin {
namespace {

constexpr std::string_view kPrefix = "nvidia.com/";
constexpr const char* kGpuResource = "nvidia.com/gpu";
constexpr int kMostMpsReplicas = 48;  // MPS's limit on the clients of one GPU
constexpr int kMostReplicas = 1 << 20;

constexpr const char* kListStrategy = "flags.plugin.deviceListStrategy";
constexpr const char* kIdStrategy = "flags.plugin.deviceIDStrategy";
constexpr const char* kPolicy = "flags.plugin.sharedDevicesAllocationPolicy";

// What the two sections under `sharing` come to. These are keys of Settings, but not of the file.
constexpr const char* kMethod = "sharing.method";
constexpr const char* kResource = "sharing.resource";
constexpr const char* kReplicas = "sharing.replicas";
constexpr const char* kOneEach = "sharing.failRequestsGreaterThanOne";
constexpr std::string_view kMethods[] = {"none", "timeSlicing", "mps"};  // by Sharing::Method

// The rest of NVIDIA's settings besides `sharing`, as of v0.20.
struct Flag {
  const char* key;
  const char* as_we_behave = nullptr;  // the value, if any, that needs no warning
};
constexpr Flag kFlags[] = {
    {"flags.migStrategy", "none"},
    {"flags.failOnInitError", "true"},
    {"flags.mpsRoot"},
    {"flags.nvidiaDriverRoot", "/"},
    {"flags.nvidiaDevRoot", "/"},
    {"flags.gdrcopyEnabled", "false"},
    {"flags.gdsEnabled", "false"},
    {"flags.mofedEnabled", "false"},
    {"flags.useNodeFeatureAPI", "false"},
    {"flags.deviceDiscoveryStrategy", "auto"},
    {"flags.plugin.passDeviceSpecs", "false"},
    {"flags.plugin.cdiAnnotationPrefix"},
    {"flags.plugin.nvidiaCTKPath"},
    {"flags.plugin.containerDriverRoot"},
    {"flags.gfd.oneshot"},
    {"flags.gfd.noTimestamp"},
    {"flags.gfd.sleepInterval"},
    {"flags.gfd.outputFile"},
    {"flags.gfd.machineTypeFile"},
    {"resources.gpus"},
    {"resources.mig"},
    {"imex.channelIDs"},
    {"imex.required", "false"},
};

void warn_unless(const Field& field, const char* harmless, Config& config) {
  if (!field) return;
  if (harmless != nullptr && field.is_scalar() && lower_case(field.text()) == harmless) return;
  config.warnings.push_back(field.describe("gpuslice does not support this; it has no effect"));
}

std::string resource_name(const Field& field) {
  std::string_view name = field.text();
  if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
  if (name.empty() || kPrefix.size() + name.size() > 63 ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") != std::string_view::npos) {
    field.reject("a resource's name", fmt::format("write {}", kGpuResource));
  }
  return fmt::format("{}{}", kPrefix, name);
}

// Nothing unless the section shares whole GPUs.
std::optional<Sharing> read_method(const Field& section, Sharing::Method method, Config& config) {
  if (section.members().empty()) return std::nullopt;
  section.allow({"renameByDefault", "failRequestsGreaterThanOne", "resources"});
  const bool is_mps = method == Sharing::Method::kMps;
  const Field rename = section["renameByDefault"];
  const Field one_each = section["failRequestsGreaterThanOne"];
  Sharing sharing{.method = method,
                  .fail_requests_greater_than_one = one_each ? one_each.boolean() : is_mps};
  if (rename && rename.boolean()) sharing.resource += ".shared";

  const Field resources = section["resources"];
  if (resources.items().empty()) resources.fail("it is missing", "list a name and its replicas");
  bool found = false;
  for (const Field& resource : resources.items()) {
    resource.allow({"name", "rename", "devices", "replicas"});
    const Field name = resource["name"];
    const bool is_gpu = resource_name(name) == kGpuResource;
    const bool is_mps_client = is_mps && config.mode_of_capped_pods() == Mode::kOverlap;
    const int replicas =
        resource["replicas"].integer(2, is_mps_client ? kMostMpsReplicas : kMostReplicas);
    if (!is_gpu) {
      config.warnings.push_back(name.describe(
          fmt::format("only {} can be shared, so {} has no effect", kGpuResource, name.text())));
      continue;
    }
    if (std::exchange(found, true)) name.fail("this resource is listed twice", "keep one");
    sharing.replicas = replicas;
    warn_unless(resource["rename"], sharing.resource.c_str(), config);
    warn_unless(resource["devices"], "all", config);
  }
  return found ? std::optional(sharing) : std::nullopt;
}

bool is_other(const Field& field, std::string_view usual, std::string_view other) {
  const std::string value = field ? lower_case(field.text()) : std::string(usual);
  if (value != usual && value != other) {
    field.reject("one of its choices", fmt::format("write {} or {}", usual, other));
  }
  return value == other;
}

void read_list_strategy(const Field& field, Config& config) {
  bool in_variable = false;
  bool& as_mounts = config.kubernetes.list_as_mounts;
  for (const Field& strategy : field.is_scalar() ? std::vector{field} : field.items()) {
    if (lower_case(strategy.text()).starts_with("cdi-")) {
      config.warnings.push_back(field.describe(fmt::format(
          "gpuslice does not support {}; it has no effect", printable(strategy.text()))));
    } else {
      (is_other(strategy, "envvar", "volume-mounts") ? as_mounts : in_variable) = true;
    }
  }
  config.kubernetes.list_in_variable = in_variable || !as_mounts;
}

void read_choices(const Field& id_strategy, const Field& policy, Config& config) {
  config.kubernetes.list_by_index = is_other(id_strategy, "uuid", "index");
  config.kubernetes.packed = is_other(policy, "distributed", "packed");
}

}  // namespace

std::vector<std::string> keys() {
  std::vector<std::string> all{"sharing.timeSlicing", "sharing.mps", kListStrategy, kIdStrategy,
                               kPolicy};
  for (const Flag& flag : kFlags) all.emplace_back(flag.key);
  return all;
}

void read(const Field& root, const std::vector<std::string>& supported, Config& config) {
  for (const auto& [key, as_we_behave] : kFlags) {
    if (std::find(supported.begin(), supported.end(), key) == supported.end()) {
      warn_unless(root[key], as_we_behave, config);
    }
  }
  read_list_strategy(root[kListStrategy], config);
  read_choices(root[kIdStrategy], root[kPolicy], config);
  const Field sliced_section = root["sharing.timeSlicing"];
  const auto sliced = read_method(sliced_section, Sharing::Method::kTimeSlicing, config);
  const auto mps = read_method(root["sharing.mps"], Sharing::Method::kMps, config);
  if (sliced && mps) {
    config.warnings.push_back(sliced_section.describe("it has no effect beside sharing.mps"));
  }
  config.sharing = mps.value_or(sliced.value_or(Sharing{}));
}

void show(const Config& config, Settings& settings) {
  const KubernetesSettings& plugin = config.kubernetes;
  settings[kListStrategy] = !plugin.list_as_mounts    ? "envvar"
                            : plugin.list_in_variable ? "envvar,volume-mounts"
                                                      : "volume-mounts";
  settings[kIdStrategy] = plugin.list_by_index ? "index" : "uuid";
  settings[kPolicy] = plugin.packed ? "packed" : "distributed";
  const Sharing& sharing = config.sharing;
  settings[kMethod] = kMethods[static_cast<int>(sharing.method)];
  settings[kResource] = sharing.resource;
  settings[kReplicas] = std::to_string(sharing.replicas);
  settings[kOneEach] = sharing.fail_requests_greater_than_one ? "true" : "false";
}

void recall(const Settings& settings, Config& config) {
  const auto field = [&](const char* key) { return Field::of_setting(settings, key); };
  if (const Field strategies = field(kListStrategy)) {
    const std::vector<std::string> names = split(strategies.text(), ',');
    config.kubernetes.list_in_variable = std::ranges::count(names, "envvar") != 0;
    config.kubernetes.list_as_mounts = std::ranges::count(names, "volume-mounts") != 0;
  }
  read_choices(field(kIdStrategy), field(kPolicy), config);

  Sharing& sharing = config.sharing;
  if (const Field method = field(kMethod)) {
    const auto* found = std::ranges::find(kMethods, method.text());
    if (found == std::end(kMethods)) method.reject("a way of sharing", "");
    sharing.method = static_cast<Sharing::Method>(found - std::begin(kMethods));
  }
  if (const Field resource = field(kResource)) sharing.resource = resource.text();
  if (const Field replicas = field(kReplicas))
    sharing.replicas = replicas.integer(1, kMostReplicas);
  if (const Field one_each = field(kOneEach))
    sharing.fail_requests_greater_than_one = one_each.boolean();
}

}  // namespace gpuslice::nvidia_plugin
