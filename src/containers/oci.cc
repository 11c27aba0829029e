#include "containers/oci.h"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "containers/names.h"
#include "entry/container.h"

namespace gpuslice::containers {
namespace {

using Json = nlohmann::json;
using Words = std::vector<std::string>;

constexpr std::size_t kLargestConfiguration = 64 << 20;
constexpr std::size_t kShortId = 12;

// Engines write null for a list that is empty.
Json part(const Json& document, const char* pointer) {
  const Json::json_pointer path(pointer);
  return document.contains(path) ? document.at(path) : Json();
}

template <typename T>
T part_or(const Json& document, const char* pointer, const T& otherwise) {
  const Json found = part(document, pointer);
  return found.is_null() ? otherwise : found.get<T>();
}

std::uint32_t outside_id(std::uint32_t id, const Json& mappings) {
  for (const Json& range : mappings) {
    const std::uint32_t offset = id - range.at("containerID").get<std::uint32_t>();
    if (offset < range.at("size")) return range.at("hostID").get<std::uint32_t>() + offset;
  }
  return id;
}

// Docker holds the container's lock while it starts, so it cannot be asked. Its record lies beside
// the files that it mounts in /etc, or beside those of the container whose network this one has.
Json dockers_record(const std::string& id, const Json& configuration) {
  for (const Json& mount : part(configuration, "/mounts")) {
    const std::string containers = parent_path(parent_path(mount.value("source", "")));
    if (base_name(containers) != "containers") continue;
    if (const auto text =
            read_file(fmt::format("{}/{}/config.v2.json", containers, id), kLargestConfiguration)) {
      return Json::parse(*text, nullptr, false);
    }
  }
  return {};
}

// podman tells only conmon, which runs the runtime.
std::optional<std::string> podmans_name(const std::string& id) {
  const auto runtime = parent_of(Process::self());
  const auto monitor = runtime ? parent_of(*runtime) : std::nullopt;
  const Words command = monitor ? monitor->command() : Words();
  const auto option = std::ranges::find(command, "-n");
  if (std::ranges::count(command, id) == 0 || command.end() - option < 2) return std::nullopt;
  return option[1];
}

std::string name_of(const std::string& id, const Json& configuration, const Json& record) {
  if (const auto name = part_or<std::string>(record, "/Name", ""); name.size() > 1) {
    return name.substr(1);  // It begins with a slash.
  }
  return podmans_name(id).value_or(
      part_or(configuration, "/annotations/nerdctl~1name", id.substr(0, kShortId)));
}

int count_slices(const Json& configuration) {
  int count = 0;
  for (const Json& hook : part(configuration, "/hooks/createRuntime")) {
    count += static_cast<int>(std::ranges::count(part_or(hook, "/args", Words()), kOciHookCommand));
  }
  for (const Json& mount : part(configuration, "/mounts")) {
    count += mount.value("destination", "") == container_ledger() ? 1 : 0;
  }
  return count;
}

std::vector<int> gpu_minors_in(const Json& configuration) {
  constexpr std::string_view kStem = "/dev/nvidia";
  std::vector<int> minors;
  for (const Json& device : part(configuration, "/linux/devices")) {
    const std::string path = device.value("path", "");
    if (path.starts_with(kStem) && parse_integer<int>(path.substr(kStem.size()))) {
      minors.push_back(device.at("minor"));
    }
  }
  return minors;
}

OciContainer container_of(const Json& state) {
  const std::filesystem::path bundle = state.at("bundle").get<std::string>();
  const auto text = read_file(bundle / "config.json", kLargestConfiguration);
  if (!text) throw_errno("read", (bundle / "config.json").string());
  const Json configuration = Json::parse(*text);
  const std::optional<Process> leader = Process::find(state.at("pid"));
  if (!leader) {
    throw Error(Code::kInvalid, "the container's first process is not on this machine",
                "use a runtime that starts it here, such as runc or crun");
  }

  const std::string id = state.at("id");
  const Json record = dockers_record(id, configuration);
  OciContainer container{.id = id,
                         .leader = *leader,
                         .root = bundle / configuration.at("root").at("path").get<std::string>(),
                         .name = name_of(id, configuration, record),
                         .command = part_or(configuration, "/process/args", Words()),
                         .user = {outside_id(part_or(configuration, "/process/user/uid", 0U),
                                             part(configuration, "/linux/uidMappings")),
                                  outside_id(part_or(configuration, "/process/user/gid", 0U),
                                             part(configuration, "/linux/gidMappings"))},
                         .gpu_minors = gpu_minors_in(configuration),
                         .slices_asked_for = count_slices(configuration),
                         .is_restarting = part_or(record, "/State/Restarting", false)};
  for (const std::string& entry : part_or(configuration, "/process/env", Words())) {
    const std::size_t equals = entry.find('=');
    if (equals != entry.npos)
      container.environment.set(entry.substr(0, equals), entry.substr(equals + 1));
  }
  for (const Json& device : part(configuration, "/linux/devices")) {
    container.device_nodes.push_back(device.value("path", ""));
  }
  const Json annotations = part(configuration, "/annotations");
  container.options = annotations.contains(kOptionsAnnotation)
                          ? annotations.at(kOptionsAnnotation).get<std::string>()
                          : container.environment.get(kOptionsVariable);
  return container;
}

}  // namespace

// runc quotes what a hook has printed. crun throws that away, so there the line goes where crun's
// own would: to its stderr and to its log, of which an engine shows one or the other.
void tell_engine(const std::string& line) {
  const auto append = [](const std::string& path, const std::string& text, int flags) {
    const Fd file(
        open(path.c_str(), O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC | flags));
    std::ignore = write(file.get(), text.data(), text.size());
  };
  fmt::print(stderr, "{}\n", line);
  const auto runtime = parent_of(Process::self());
  if (!runtime || identity_of("/proc/self/fd/2") != identity_of("/dev/null")) return;
  append(fmt::format("/proc/{}/fd/2", runtime->pid), line + "\n", 0);
  const Words command = runtime->command();
  if (const auto option = std::ranges::find(command, "--log"); command.end() - option >= 2) {
    append(option[1], Json{{"level", "error"}, {"msg", line}}.dump() + "\n", O_NOFOLLOW);
  }
}

OciContainer read_container(std::FILE* state) {
  try {
    return container_of(Json::parse(state));
  } catch (const Json::exception& error) {
    throw Error(Code::kInvalid,
                fmt::format("cannot read the container's description: {}", error.what()),
                "this command is for an OCI runtime to run");
  }
}

}  // namespace gpuslice::containers
