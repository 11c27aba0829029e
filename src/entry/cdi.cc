#include "entry/cdi.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace gpuslice::cdi {
namespace {

using Json = nlohmann::json;

// The first that allows a device's name to begin with a digit, and one that containerd 1.7 reads.
constexpr const char* kCdiVersion = "0.5.0";

Json json_of(const Edits& edits) {
  Json json = Json::object();
  for (const auto& [name, value] : edits.entry.variables) {
    if (value) json["env"].push_back(name + "=" + *value);
  }
  for (const Mount& mount : edits.entry.mounts) {
    json["mounts"].push_back(
        {{"containerPath", mount.container_path},
         {"hostPath", mount.host_path},
         {"options", {mount.read_only ? "ro" : "rw", "nosuid", "nodev", "rbind", "rprivate"}}});
  }
  for (const Hook& hook : edits.hooks) {
    json["hooks"].push_back(
        {{"hookName", hook.stage}, {"path", hook.arguments.at(0)}, {"args", hook.arguments}});
    if (!hook.environment.empty()) json["hooks"].back()["env"] = hook.environment;
  }
  return json;
}

}  // namespace

std::string to_json(const Spec& spec) {
  Json json{{"cdiVersion", kCdiVersion}, {"kind", spec.kind}};
  json["containerEdits"] = json_of(spec.common);
  for (const auto& [name, edits] : spec.devices) {
    json["devices"].push_back({{"name", name}, {"containerEdits", json_of(edits)}});
  }
  try {
    return json.dump(2) + "\n";
  } catch (const Json::type_error&) {
    throw Error(Code::kInvalid, "a CDI spec cannot hold a path that is not UTF-8");
  }
}

}  // namespace gpuslice::cdi
