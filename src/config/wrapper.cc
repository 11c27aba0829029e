#include "config/wrapper.h"

#include <algorithm>

#include "base/text.h"

namespace gpuslice {
namespace {

Field default_among(const Field& files, const Field& choice, const char* wrapper) {
  const std::vector<Field> all = files.members();
  if (all.empty()) files.fail(fmt::format("{} no file here", wrapper), "give the file itself");
  const bool is_chosen = choice && !choice.text().empty();
  const auto found = std::ranges::find(all, is_chosen ? choice.text() : "default", &Field::name);
  if (found != all.end()) return *found;
  if (all.size() == 1 && !is_chosen) return all.front();

  std::vector<std::string> names;
  std::ranges::transform(all, std::back_inserter(names), &Field::name);
  if (is_chosen) choice.reject("among the files", printable("write one of " + join(names, ", ")));
  files.fail(fmt::format("{} several files: {}", wrapper, join(names, ", ")),
             "give just one, or name one 'default'");
}

// The value `config` of NVIDIA's plugin's chart, or `devicePlugin.config` of the GPU Operator's.
std::optional<Field> file_in_values(const Field& config) {
  const Field files = config["data"] ? config["data"] : config["map"];
  if (const Field name = config["name"]; name && !name.text().empty() && files.members().empty()) {
    name.fail("these are Helm values, which only name a ConfigMap", "give that ConfigMap's file");
  }
  if (!files) return std::nullopt;
  return default_among(files, config["default"], "these Helm values have");
}

}  // namespace

std::optional<Field> wrapped_file(const Field& root) {
  if (const Field kind = root["kind"]; kind.is_scalar() && kind.text() == "ConfigMap") {
    return default_among(root["data"], root["default"], "this ConfigMap has");
  }
  // The file's own keys: beside these, any other is a mistake in it.
  if (root["version"] || root["gpuslice"] || root["sharing"]) return std::nullopt;
  if (const Field config = root["devicePlugin.config"]) return file_in_values(config);
  if (const Field config = root["config"]) {  // In gpuslice's chart, this may be the file itself.
    return config.is_scalar() ? config : file_in_values(config).value_or(config);
  }
  return root["map"] ? file_in_values(root) : std::nullopt;
}

}  // namespace gpuslice
