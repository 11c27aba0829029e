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

constexpr const char* kMigStrategy = "flags.migStrategy";
constexpr std::string_view kMigStrategies[] = {"none", "single", "mixed"};  // by MigStrategy
constexpr const char* kListStrategy = "flags.plugin.deviceListStrategy";
constexpr const char* kIdStrategy = "flags.plugin.deviceIDStrategy";
constexpr const char* kAnnotationPrefix = "flags.plugin.cdiAnnotationPrefix";
constexpr const char* kPassDevices = "flags.plugin.passDeviceSpecs";
constexpr const char* kDriverRoot = "flags.nvidiaDriverRoot";
constexpr const char* kDeviceRoot = "flags.nvidiaDevRoot";
constexpr const char* kPolicy = "flags.plugin.sharedDevicesAllocationPolicy";

// What the two sections under `sharing` come to. These are keys of Settings, but not of the file.
constexpr const char* kMethod = "sharing.method";
constexpr const char* kResource = "sharing.resource";
constexpr const char* kReplicas = "sharing.replicas";
constexpr const char* kReplicasByGpu = "sharing.replicasByGpu";
constexpr const char* kReplicasByMigResource = "sharing.replicasByMigResource";
constexpr const char* kOneEach = "sharing.failRequestsGreaterThanOne";
constexpr std::string_view kMethods[] = {"none", "timeSlicing", "mps"};  // by Sharing::Method

constexpr std::pair<std::string_view, bool KubernetesSettings::*> kListStrategies[] = {
    {"envvar", &KubernetesSettings::list_in_variable},
    {"volume-mounts", &KubernetesSettings::list_as_mounts},
    {"cdi-annotations", &KubernetesSettings::list_as_cdi_annotations},
    {"cdi-cri", &KubernetesSettings::list_as_cdi_devices}};

// The rest of NVIDIA's settings besides `sharing`, as of v0.20.
struct Flag {
  const char* key;
  const char* as_we_behave = nullptr;  // the value, if any, that needs no warning
};
constexpr Flag kFlags[] = {
    {"flags.failOnInitError", "true"},
    {"flags.mpsRoot"},
    {"flags.gdrcopyEnabled", "false"},
    {"flags.gdsEnabled", "false"},
    {"flags.mofedEnabled", "false"},
    {"flags.useNodeFeatureAPI", "false"},
    {"flags.deviceDiscoveryStrategy", "auto"},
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

// NVIDIA's `devices`: a number of GPUs from the first, or a list of indices and UUIDs.
std::vector<std::string> chosen_gpus(const Field& devices) {
  constexpr int kMostGpus = 255;
  std::vector<std::string> gpus;
  if (devices.is_scalar()) {
    const int count = devices.integer(1, kMostGpus);
    for (int index = 0; index < count; ++index) gpus.push_back(std::to_string(index));
    return gpus;
  }
  for (const Field& gpu : devices.items()) {
    const std::string id = lower_case(gpu.text());
    const bool is_uuid = id.size() == 40 && id.starts_with("gpu-") &&
                         id.find_first_not_of("0123456789abcdef-", 4) == std::string::npos;
    const auto index = parse_integer<std::uint8_t>(id);
    if (!index && !is_uuid) gpu.reject("a GPU", "write an index or a whole UUID");
    gpus.push_back(index ? std::to_string(*index) : "GPU" + id.substr(3));
  }
  return gpus;
}

// NVIDIA's plugin gives every GPU the same number whatever `devices` says, and files that rely on
// that go on meaning it. Only one that lists the resource again can mean anything else.
void read_replicas(const std::vector<std::pair<Field, int>>& entries, Sharing& sharing,
                   Config& config) {
  bool has_the_rest = false;
  for (const auto& [resource, replicas] : entries) {
    const Field devices = resource["devices"];
    if (entries.size() == 1) warn_unless(devices, "all", config);
    if (entries.size() == 1 || !devices ||
        (devices.is_scalar() && lower_case(devices.text()) == "all")) {
      if (std::exchange(has_the_rest, true)) {
        resource["name"].fail("this resource is listed twice",
                              "keep one, or give each its devices");
      }
      sharing.replicas = replicas;
      continue;
    }
    for (const std::string& gpu : chosen_gpus(devices)) {
      if (sharing.replicas_by_gpu.emplace(gpu, replicas).first->second == replicas) continue;
      devices.fail(fmt::format("GPU {} has another number of replicas already", gpu), "keep one");
    }
  }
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
  std::vector<std::pair<Field, int>> entries;
  for (const Field& resource : resources.items()) {
    resource.allow({"name", "rename", "devices", "replicas"});
    const Field name = resource["name"];
    const bool is_gpu = resource_name(name) == kGpuResource;
    const bool is_mps_client = is_mps && config.mode_of_capped_pods() == Mode::kOverlap;
    const int replicas =
        resource["replicas"].integer(2, is_mps_client ? kMostMpsReplicas : kMostReplicas);
    if (resource_name(name).starts_with("nvidia.com/mig-") &&
        config.kubernetes.mig_strategy == KubernetesSettings::MigStrategy::kMixed) {
      if (!sharing.replicas_by_mig_resource.emplace(resource_name(name), replicas).second) {
        name.fail("this resource is listed twice", "keep one");
      }
      warn_unless(resource["rename"], nullptr, config);
      warn_unless(resource["devices"], "all", config);
      continue;
    }
    if (!is_gpu) {
      config.warnings.push_back(name.describe(fmt::format(
          "only {} can be shared, and MIG's profiles under migStrategy mixed, so {} has no effect",
          kGpuResource, name.text())));
      continue;
    }
    entries.emplace_back(resource, replicas);
    warn_unless(resource["rename"], sharing.resource.c_str(), config);
  }
  read_replicas(entries, sharing, config);
  return entries.empty() && sharing.replicas_by_mig_resource.empty() ? std::nullopt
                                                                     : std::optional(sharing);
}

bool is_other(const Field& field, std::string_view usual, std::string_view other) {
  const std::string value = field ? lower_case(field.text()) : std::string(usual);
  if (value != usual && value != other) {
    field.reject("one of its choices", fmt::format("write {} or {}", usual, other));
  }
  return value == other;
}

void use_list_strategies(const std::vector<std::string>& names, KubernetesSettings& plugin) {
  if (names.empty()) return;
  for (const auto& [name, is_on] : kListStrategies)
    plugin.*is_on = std::ranges::count(names, name) != 0;
}

void read_list_strategy(const Field& field, Config& config) {
  std::vector<std::string> names;
  for (const Field& strategy : field.is_scalar() ? std::vector{field} : field.items()) {
    // The variable that NVIDIA's plugin takes in place of this key has them between commas.
    for (const std::string& name : words(lower_case(strategy.text()), ", ")) {
      if (std::ranges::none_of(kListStrategies,
                               [&](const auto& known) { return known.first == name; })) {
        strategy.reject("one of its choices",
                        "write envvar, volume-mounts, cdi-annotations or cdi-cri");
      }
      names.push_back(name);
    }
  }
  use_list_strategies(names, config.kubernetes);
}

void read_annotation_prefix(const Field& field, Config& config) {
  if (!field) return;
  if (!field.text().ends_with('/'))
    field.reject("a prefix", "end it with a slash, as in cdi.k8s.io/");
  config.kubernetes.cdi_annotation_prefix = field.text();
}

// The two roots matter only for the device nodes: the driver's files come from NVIDIA's toolkit.
void read_device_root(const Field& root, Config& config) {
  const Field pass = root[kPassDevices];
  if (!pass || !pass.boolean()) {
    for (const char* key : {kDriverRoot, kDeviceRoot}) warn_unless(root[key], "/", config);
    return;
  }
  std::string path = "/";
  for (const Field& field : {root[kDriverRoot], root[kDeviceRoot]}) {
    if (!field || field.text().empty()) continue;
    if (!field.text().starts_with('/')) field.reject("an absolute path", "begin it with a slash");
    path = "/" + join(words(field.text(), "/"), "/");
  }
  config.kubernetes.device_root = path;
}

void read_mig_strategy(const Field& field, Config& config) {
  if (!field) return;
  const auto* found = std::ranges::find(kMigStrategies, lower_case(field.text()));
  if (found == std::end(kMigStrategies))
    field.reject("one of its choices", "write none, single or mixed");
  config.kubernetes.mig_strategy =
      static_cast<KubernetesSettings::MigStrategy>(found - std::begin(kMigStrategies));
}

void read_choices(const Field& id_strategy, const Field& policy, Config& config) {
  config.kubernetes.list_by_index = is_other(id_strategy, "uuid", "index");
  config.kubernetes.packed = is_other(policy, "distributed", "packed");
}

}  // namespace

std::vector<std::string> keys() {
  std::vector<std::string> all{
      "sharing.timeSlicing", "sharing.mps", kListStrategy, kIdStrategy, kPolicy,
      kAnnotationPrefix,     kPassDevices,  kDriverRoot,   kDeviceRoot, kMigStrategy};
  for (const Flag& flag : kFlags) all.emplace_back(flag.key);
  return all;
}

void read(const Field& root, const std::vector<std::string>& supported, Config& config) {
  for (const auto& [key, as_we_behave] : kFlags) {
    if (std::find(supported.begin(), supported.end(), key) == supported.end()) {
      warn_unless(root[key], as_we_behave, config);
    }
  }
  read_mig_strategy(root[kMigStrategy], config);
  read_list_strategy(root[kListStrategy], config);
  read_annotation_prefix(root[kAnnotationPrefix], config);
  read_device_root(root, config);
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
  std::vector<std::string> strategies;
  for (const auto& [name, is_on] : kListStrategies) {
    if (plugin.*is_on) strategies.emplace_back(name);
  }
  settings[kListStrategy] = join(strategies, ",");
  settings[kIdStrategy] = plugin.list_by_index ? "index" : "uuid";
  settings[kPolicy] = plugin.packed ? "packed" : "distributed";
  const Sharing& sharing = config.sharing;
  settings[kMethod] = kMethods[static_cast<int>(sharing.method)];
  settings[kResource] = sharing.resource;
  settings[kReplicas] = std::to_string(sharing.replicas);
  settings[kOneEach] = sharing.fail_requests_greater_than_one ? "true" : "false";

  // Only where they are set, so that a file from before they were known keeps its fingerprint.
  if (plugin.list_as_cdi_annotations) settings[kAnnotationPrefix] = plugin.cdi_annotation_prefix;
  if (plugin.device_root) settings[kDeviceRoot] = *plugin.device_root;
  if (plugin.mig_strategy != KubernetesSettings::MigStrategy::kNone) {
    settings[kMigStrategy] = kMigStrategies[static_cast<int>(plugin.mig_strategy)];
  }
  for (const auto& [name, replicas] : sharing.replicas_by_mig_resource) {
    settings[fmt::format("{}.{}", kReplicasByMigResource, name)] = std::to_string(replicas);
  }
  for (const auto& [gpu, replicas] : sharing.replicas_by_gpu) {
    settings[fmt::format("{}.{}", kReplicasByGpu, gpu)] = std::to_string(replicas);
  }
}

void recall(const Settings& settings, Config& config) {
  const auto field = [&](const char* key) { return Field::of_setting(settings, key); };
  if (const Field strategies = field(kListStrategy)) {
    use_list_strategies(split(strategies.text(), ','), config.kubernetes);
  }
  read_mig_strategy(field(kMigStrategy), config);
  read_annotation_prefix(field(kAnnotationPrefix), config);
  if (const Field root = field(kDeviceRoot)) config.kubernetes.device_root = root.text();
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
  for (const auto& [stem, counts] :
       {std::pair(kReplicasByGpu, &sharing.replicas_by_gpu),
        std::pair(kReplicasByMigResource, &sharing.replicas_by_mig_resource)}) {
    const std::string prefix = fmt::format("{}.", stem);
    for (const auto& [key, value] : settings) {
      if (key.starts_with(prefix))
        (*counts)[key.substr(prefix.size())] = field(key.c_str()).integer(1, kMostReplicas);
    }
  }
  if (const Field one_each = field(kOneEach))
    sharing.fail_requests_greater_than_one = one_each.boolean();
}

}  // namespace gpuslice::nvidia_plugin
