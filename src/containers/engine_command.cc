#include "containers/engine_command.h"

#include <span>

#include "base/error.h"
#include "base/text.h"
#include "containers/command_line.h"
#include "containers/gpus.h"
#include "containers/names.h"
#include "ledger/terms.h"

namespace gpuslice::containers {
namespace {

using Kind = EngineCommand::Kind;
using Line = std::vector<std::string>;

constexpr std::string_view kEngines = "docker podman nerdctl docker-compose podman-compose enroot";

// Most of the engines' options take a value, so these are the ones that do not.
constexpr std::string_view kGlobalFlags =
    "-D -h -r -v --debug --debug-full --experimental --help --insecure-registry --noout --remote "
    "--syslog "
    "--tls --tlsverify --trace --transient-store --version";
constexpr std::string_view kRunFlags =
    "-P -d -i -q -t --detach --disable-content-trust --env-host --help --http-proxy --init "
    "--interactive "
    "--no-healthcheck --no-hostname --no-hosts --oom-kill-disable --passwd --privileged "
    "--publish-all --quiet --read-only --read-only-tmpfs --replace --rm --rmi --rootfs "
    "--sig-proxy --tls-verify --tty --unsetenv-all --use-api-socket";

auto all_but(std::string_view flags) {
  return [flags](const std::string& name) { return !is_among(name, flags); };
}

// What an option gives the container: --gpus 2, --gpus device=1, a CDI device or NVIDIA's variable.
std::string gpus_in(const Option& option) {
  const auto after = [&](const std::string& mark) {
    const std::size_t at = option.value.find(mark);
    return at != std::string::npos ? join(words(option.value.substr(at + mark.size()), ",\""), ",")
                                   : "";
  };
  if (option.name == "--device") return after("nvidia.com/gpu=");
  if (is_among(option.name, "-e --env")) return after(fmt::format("{}=", kNvidiasVariable));
  if (option.name != "--gpus") return "";
  std::string list = after("device=");
  const int count = std::min(parse_integer<int>(option.value).value_or(0), kMaxGpusInSlice);
  for (int index = 0; index < count; ++index) list += fmt::format("{},", index);
  return list;
}

void read_run_options(const Line& line, EngineCommand& found) {
  std::size_t next = found.options;
  for (const auto& [name, value] : take_options(line, next, all_but(kRunFlags))) {
    if (is_among(name, "-d --detach") && found.kind == Kind::kRun &&
        is_among(lower_case(value), "1 t true")) {
      found.kind = Kind::kDetachedRun;
    }
    found.gpus += gpus_in({name, value}) + ",";
    if (name == "--name") found.name = value;
    if (name == "--device" && value.starts_with(kVendor)) found.has_device = true;
    if (is_among(name, "-v --volume --mount") &&
        value.find(ledger::kContainerSlice) != value.npos) {
      found.mounts_slice = true;
    }
  }
}

std::optional<Kind> kind_of(const std::string& engine, const std::string& verb,
                            std::span<const std::string> rest) {
  const auto mentions = [&](std::string_view verbs) {
    return std::ranges::any_of(rest, [&](const auto& word) { return is_among(word, verbs); });
  };
  const auto when = [](bool applies, Kind kind) {
    return applies ? std::optional(kind) : std::nullopt;
  };
  if (engine == "enroot") return when(verb == "start", Kind::kEnrootStart);
  if (verb == "compose") return when(mentions("create exec restart run start up"), Kind::kCompose);
  if (verb == "run") return Kind::kRun;
  if (verb == "create") return Kind::kCreate;
  return when(
      is_among(verb, "exec restart start") || (is_among(verb, "kube play pod service stack") &&
                                               mentions("create deploy kube play restart start")),
      Kind::kExisting);
}

// One field of a line of CSV.
std::string csv_field(const std::string& text) {
  if (text.find_first_of(",\"\n") == text.npos) return text;
  return fmt::format("\"{}\"", join(split(text, '"'), "\"\""));
}

std::string fstab_field(const std::string& path) {
  std::string field;
  for (const char character : path) {
    const bool is_special = std::string_view(" \t\n\\").find(character) != std::string_view::npos;
    field += is_special ? fmt::format("\\{:03o}", int{character}) : std::string(1, character);
  }
  return field;
}

}  // namespace

std::optional<EngineCommand> find_engine_command(const Line& command) {
  const Stage last = stages_of(command).back();
  if (!is_among(last.program, kEngines)) return std::nullopt;
  std::size_t next = last.index + 1;
  std::string verb = "compose";
  std::string title = last.program;
  if (!last.program.ends_with("-compose")) {
    take_options(command, next, all_but(kGlobalFlags));
    if (next < command.size() && command[next] == "container") ++next;
    if (next == command.size()) return std::nullopt;
    verb = command[next++];
    title += " " + verb;
  }
  const std::optional<Kind> kind = kind_of(last.program, verb, std::span(command).subspan(next));
  if (!kind) return std::nullopt;
  EngineCommand found{.kind = *kind, .title = title, .options = next};
  if (kind == Kind::kRun || kind == Kind::kCreate) read_run_options(command, found);
  return found;
}

std::string mount_option(const Mount& mount) {
  return fmt::format("type=bind,{},{}{}", csv_field("src=" + mount.host_path),
                     csv_field("dst=" + mount.container_path), mount.read_only ? ",readonly" : "");
}

std::string fstab_line(const Mount& mount, char separator) {
  return join({fstab_field(mount.host_path), fstab_field(mount.container_path), "none",
               fmt::format("x-create=auto,bind,{},nosuid,nodev", mount.read_only ? "ro" : "rw")},
              {&separator, 1});
}

}  // namespace gpuslice::containers
