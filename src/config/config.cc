#include "config/config.h"

#include <sys/stat.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/files.h"
#include "base/text.h"
#include "config/field.h"
#include "config/nvidia_plugin.h"
#include "config/wrapper.h"
#include "slices/gpu_index.h"

namespace gpuslice {
namespace {

// Those that the first release lacked. They are left out of the settings while they have their
// defaults, so that a file from then keeps its fingerprint.
template <typename AnyConfig, typename Visit>
void for_each_later_setting(AnyConfig& config, Visit visit) {
  visit("gpuslice.excludeGpus", config.excluded_gpus);
  visit("gpuslice.showArguments", config.show_arguments);
  visit("gpuslice.historyRetention", config.history_retention);
  visit("gpuslice.limits.groups", config.groups);
  visit("gpuslice.hostReserve", config.host_reserve);
  visit("gpuslice.driverCap", config.driver_cap);
}

// Every setting, by its key. A line here makes the key known, reads it, and puts it in the
// fingerprint. A member of a new type also needs a `read`, a `show` and a `recall` below.
template <typename AnyConfig, typename Visit>
void for_each_setting(AnyConfig& config, Visit visit) {
  visit("gpuslice.mode", config.mode);
  visit("gpuslice.mps.multiUser", config.mps.multi_user);
  visit("gpuslice.mps.keepUp", config.mps.keep_up);
  visit("gpuslice.mps.exclusive", config.mps.exclusive);
  visit("gpuslice.mps.idleTimeout", config.mps.idle_timeout);
  visit("gpuslice.stopGrace", config.stop_grace);
  visit("gpuslice.stopEscapes", config.stop_escapes);
  visit("gpuslice.limits.everyUser", config.every_user);
  visit("gpuslice.limits.users", config.users);
  visit("gpuslice.kubernetes.byMemory", config.kubernetes.by_memory);
  visit("gpuslice.kubernetes.capTimeSlices", config.kubernetes.cap_time_slices);
  visit("gpuslice.kubernetes.mountMpsShm", config.kubernetes.mount_mps_shm);
  for_each_later_setting(config, visit);
}

// Each `read` is given a field that has a value. Each `show` spells equal values alike, and
// different ones differently. Each `recall` undoes a `show`.

void read(const Field& field, bool& value) { value = field.boolean(); }

void show(bool value, const std::string& key, Settings& settings) {
  settings[key] = value ? "true" : "false";
}

void read(const Field& field, std::chrono::milliseconds& value) {
  value = field.parsed(parse_duration);
  if (value > std::chrono::days(365)) field.reject("a year or less", "write a shorter time");
}

// What is older is deleted, and "90" or "6m" would be read as seconds or minutes.
void read(const Field& field, std::chrono::days& value) {
  const std::chrono::milliseconds length = field.parsed(parse_duration);
  if (length < std::chrono::days(1) || length > std::chrono::days(36'500)) {
    field.reject("from a day to a hundred years", "write it in days, as 90d");
  }
  value = std::chrono::ceil<std::chrono::days>(length);
}

void show(std::chrono::milliseconds value, const std::string& key, Settings& settings) {
  const std::int64_t count = value.count();
  settings[key] = count % 1000 == 0 ? fmt::format("{}s", count / 1000) : fmt::format("{}ms", count);
}

void read(const Field& field, std::optional<Mode>& value) {
  const std::string name = lower_case(field.text());
  value = mode_named(name);
  if (!value && name != "auto") field.reject("a mode", "write auto, overlap or isolated");
}

void show(const std::optional<Mode>& value, const std::string& key, Settings& settings) {
  settings[key] = value ? name_of(*value) : "auto";
}

constexpr const char* kUnlimited = "unlimited";

Compute parse_total_compute(std::string_view text) {
  const auto percent =
      parse_integer<Compute>(trim(text.substr(0, text.size() - text.ends_with('%'))));
  if (percent < 1 || percent > 100'000) {
    throw Error(Code::kInvalid, fmt::format("'{}' is not a whole percentage from 1", text),
                "write 50% for half of a GPU, or 200% for two");
  }
  return percent.value_or(0) * (kWholeGpu / 100);
}

// `at` gives the field of a name.
void read_limits(const auto& at, UserLimits& limits) {
  const auto is_limit = [&](const char* name) {
    return at(name) && lower_case(at(name).text()) != kUnlimited;
  };
  if (is_limit("memory")) limits.memory = at("memory").parsed(parse_size);
  if (is_limit("slices")) limits.slices = at("slices").integer(0, 1'000'000);
  if (is_limit("compute")) limits.compute = at("compute").parsed(parse_total_compute);
  if (is_limit("runTime")) read(at("runTime"), limits.run_time.emplace());
  if (limits.run_time == std::chrono::milliseconds(0)) {
    at("runTime").reject("a time above zero", "write unlimited, or set slices to 0");
  }
  if (at("highPriority")) limits.high_priority = at("highPriority").boolean();
}

void read(const Field& field, UserLimits& limits) {
  field.allow({"memory", "slices", "compute", "runTime", "highPriority"});
  read_limits([&](const char* name) { return field[name]; }, limits);
}

std::string exact_size(Bytes size) {
  if (size % kGiB == 0) return fmt::format("{}GiB", size / kGiB);
  return size % kMiB == 0 ? fmt::format("{}MiB", size / kMiB) : fmt::format("{}B", size);
}

void read(const Field& field, std::optional<Bytes>& size) {
  if (field.text() == "0") {
    size = 0;
  } else if (lower_case(field.text()) != "auto") {
    size = field.parsed(parse_size);
  }
}

void show(const std::optional<Bytes>& size, const std::string& key, Settings& settings) {
  settings[key] = !size ? "auto" : *size == 0 ? "0" : exact_size(*size);
}

constexpr const char* kWherePossible = "wherePossible";

void read(const Field& field, DriverCap& value) {
  if (lower_case(field.text()) == lower_case(kWherePossible)) {
    value = DriverCap::kWherePossible;
    return;
  }
  try {
    value = field.boolean() ? DriverCap::kRequired : DriverCap::kOff;
  } catch (const Error&) {
    field.reject("a choice", "write true, false or wherePossible");
  }
}

void show(DriverCap value, const std::string& key, Settings& settings) {
  show(value == DriverCap::kRequired, key, settings);
  if (value == DriverCap::kWherePossible) settings[key] = kWherePossible;
}

void show(const UserLimits& limits, const std::string& key, Settings& settings) {
  settings[key + ".memory"] = limits.memory ? exact_size(*limits.memory) : kUnlimited;
  settings[key + ".slices"] = limits.slices ? std::to_string(*limits.slices) : kUnlimited;
  // Only where it is set, so that a file from before it was known keeps its fingerprint.
  if (limits.high_priority) show(true, key + ".highPriority", settings);
  if (limits.compute) settings[key + ".compute"] = format_compute(*limits.compute);
  if (limits.run_time) show(*limits.run_time, key + ".runTime", settings);
}

void read(const Field& field, std::map<std::string, UserLimits>& users) {
  const std::string kind = lower_case(field.name()) == "groups" ? "group" : "user";
  for (const Field& user : field.members()) {
    std::string name = user.name();
    if (name.empty() || name.size() > 256 || name != printable(name)) {
      user.fail("this is not a " + kind, fmt::format("write a {}'s name or {}id", kind, kind[0]));
    }
    if (const auto uid = parse_integer<uid_t>(name)) name = std::to_string(*uid);
    const auto [entry, is_new] = users.try_emplace(name);
    if (!is_new) user.fail(fmt::format("this {} is listed twice", kind), "keep one");
    read(user, entry->second);
  }
}

void show(const std::map<std::string, UserLimits>& users, const std::string& key,
          Settings& settings) {
  for (const auto& [name, limits] : users) show(limits, fmt::format("{}.{}", key, name), settings);
}

void read(const Field& field, std::set<std::string>& gpus) {
  if (field.is_scalar() && lower_case(field.text()) == "none") return;
  for (const Field& gpu : field.is_scalar() ? std::vector{field} : field.items()) {
    const std::string id = lower_case(gpu.text());
    const bool is_uuid = id.size() == 40 && (id.starts_with("gpu-") || id.starts_with("mig-")) &&
                         id.find_first_not_of("0123456789abcdef-", 4) == std::string::npos;
    if (const auto index = GpuIndex::parse(id); index && !field.is_scalar()) {
      gpus.insert(index->text());
    } else if (is_uuid || id == "all") {
      gpus.insert(is_uuid ? (id[0] == 'g' ? "GPU" : "MIG") + id.substr(3) : id);
    } else {
      gpu.reject("a choice of GPUs", "write all, or a list of indices and whole UUIDs");
    }
  }
  if (gpus.contains("all")) gpus = {"all"};
}

void show(const std::set<std::string>& gpus, const std::string& key, Settings& settings) {
  settings[key] = gpus.empty() ? "none" : join({gpus.begin(), gpus.end()}, ",");
}

// A single value is spelled as a file may have it.
template <typename Value>
void recall(const Settings& settings, const std::string& key, Value& value) {
  if (const Field field = Field::of_setting(settings, key)) read(field, value);
}

void recall(const Settings& settings, const std::string& key, UserLimits& limits) {
  read_limits([&](const char* name) { return Field::of_setting(settings, key + "." + name); },
              limits);
}

// A user's name may have dots in it, so it is all that lies between the key and the last dot.
void recall(const Settings& settings, const std::string& key,
            std::map<std::string, UserLimits>& users) {
  for (const auto& [full_key, value] : settings) {
    if (!full_key.starts_with(key + ".") || !full_key.ends_with(".slices")) continue;
    const std::string users_key = full_key.substr(0, full_key.rfind('.'));
    if (users_key != key) recall(settings, users_key, users[users_key.substr(key.size() + 1)]);
  }
}

void recall(const Settings& settings, const std::string& key, std::set<std::string>& gpus) {
  const Field field = Field::of_setting(settings, key);
  if (!field || field.text() == "none") return;
  for (const std::string& gpu : split(field.text(), ',')) gpus.insert(gpu);
}

// Pods come with any uid and at any moment, and a resource is offered only while its MPS answers.
void imply_mps_for_pods(const Field& root, Config& config) {
  const bool has_replicas = config.sharing.method == Sharing::Method::kMps;
  if (!has_replicas && config.kubernetes.by_memory.empty()) return;
  if (config.mode_of_capped_pods() != Mode::kOverlap) return;
  for (const Field& field : {root["gpuslice.mps.multiUser"], root["gpuslice.mps.keepUp"]}) {
    if (field && !field.boolean()) {
      field.fail(fmt::format("{} needs it on", has_replicas ? "sharing.mps" : "byMemory"),
                 "remove it, or set gpuslice.mode to isolated");
    }
  }
  config.mps.multi_user = true;
  config.mps.keep_up = true;
}

Config read_config(const Field& root) {
  // First, since another version has other keys.
  if (const Field version = root["version"]; version && version.text() != "v1") {
    version.reject("a version that this gpuslice reads", "write v1");
  }

  Config config;
  std::vector<std::string> own{"version"};
  for_each_setting(config, [&](const char* key, const auto&) { own.emplace_back(key); });
  std::vector<std::string> all = nvidia_plugin::keys();
  all.insert(all.begin(), own.begin(), own.end());
  root.allow(all);

  for_each_setting(config, [&](const char* key, auto& value) {
    if (const Field field = root[key]) read(field, value);
  });
  nvidia_plugin::read(root, own, config);
  imply_mps_for_pods(root, config);
  return config;
}

Config read_text(std::string_view text, const Field& root) {
  Config config = read_config(root);
  if (trim(text).empty()) config.warnings.push_back(root.describe("it is empty: defaults apply"));
  return config;
}

}  // namespace

Config parse_config(std::string_view text, const std::string& file_name) {
  const Field root(yaml::parse(text, file_name), file_name);
  const std::optional<Field> file = wrapped_file(root);
  if (!file) return read_text(text, root);
  const std::string inner_name = fmt::format("{} ({})", file_name, printable(file->name()));
  Config config = file->is_scalar()
                      ? read_text(file->text(), {yaml::parse(file->text(), inner_name), inner_name})
                      : read_config(*file);
  config.warnings.push_back(file->describe("this is the configuration; the rest has no effect"));
  return config;
}

Config load_config(const std::string& path) {
  // A pipe would read as empty, which is a valid configuration with no limits.
  struct stat status {};
  const bool is_special = stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode);
  const auto text = is_special ? std::nullopt : read_file(path, yaml::kLargestFile + 1);
  if (!text) {
    const std::string why = is_special ? "it is not a regular file" : describe_errno(errno);
    throw Error(Code::kInvalid,
                fmt::format("cannot read the configuration {}: {}", printable(path), why),
                "check the path");
  }
  return parse_config(*text, path);
}

Settings settings_of(const Config& config) {
  Settings settings;
  for_each_setting(config, [&](const char* key, const auto& value) { show(value, key, settings); });
  const Config usual;
  Settings defaults;
  for_each_later_setting(usual,
                         [&](const char* key, const auto& value) { show(value, key, defaults); });
  for (const auto& [key, value] : defaults) {
    if (settings.at(key) == value) settings.erase(key);
  }
  nvidia_plugin::show(config, settings);
  return settings;
}

Config config_of(const Settings& settings) {
  Config config;
  for_each_setting(config, [&](const char* key, auto& value) { recall(settings, key, value); });
  nvidia_plugin::recall(settings, config);
  return config;
}

std::string fingerprint(const Settings& settings) {
  std::string canonical;
  for (const auto& [key, value] : settings) {
    canonical += fmt::format("{}:{}{}:{}", key.size(), key, value.size(), value);
  }
  return fmt::format("{:016x}", XXH3_64bits(canonical.data(), canonical.size()));
}

std::vector<std::string> differences(const Settings& wanted, const Settings& in_force) {
  std::set<std::string> keys;
  for (const Settings* settings : {&wanted, &in_force}) {
    for (const auto& [key, value] : *settings) keys.insert(key);
  }
  std::vector<std::string> lines;
  for (const std::string& key : keys) {
    const auto value_in = [&](const Settings& settings) {
      const auto found = settings.find(key);
      return found == settings.end() ? "nothing" : found->second;
    };
    if (value_in(wanted) == value_in(in_force)) continue;
    lines.push_back(printable(fmt::format("{}: {} is wanted, {} is in force", key, value_in(wanted),
                                          value_in(in_force))));
  }
  return lines;
}

}  // namespace gpuslice
