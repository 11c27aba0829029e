#include "containers/engine_command.h"

#include <span>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "containers/gpus.h"
#include "containers/names.h"
#include "ledger/terms.h"

namespace gpuslice::containers {
namespace {

using Kind = EngineCommand::Kind;
using Line = std::vector<std::string>;

// Each runs the command that follows its own options.
constexpr std::string_view kPrefixes =
    "chrt doas env ionice nice nohup numactl run0 setsid stdbuf sudo taskset time timeout";
constexpr std::string_view kEngines = "docker podman nerdctl docker-compose podman-compose enroot";

// Most of the engines' options take a value, so these are the ones that do not.
constexpr std::string_view kGlobalLetters = "Dhrv";
constexpr std::string_view kGlobalFlags =
    "--debug --debug-full --experimental --help --insecure-registry --noout --remote --syslog "
    "--tls --tlsverify --trace --transient-store --version";
constexpr std::string_view kRunLetters = "Pdiqt";
constexpr std::string_view kRunFlags =
    "--detach --disable-content-trust --env-host --help --http-proxy --init --interactive "
    "--no-healthcheck --no-hostname --no-hosts --oom-kill-disable --passwd --privileged "
    "--publish-all --quiet --read-only --read-only-tmpfs --replace --rm --rmi --rootfs "
    "--sig-proxy --tls-verify --tty --unsetenv-all --use-api-socket";

bool is_among(const std::string& word, std::string_view list) {
  return std::ranges::count(words(list), word) != 0;
}

struct Option {
  std::string name;  // "--name", or "-d"
  std::string value;
};

// Reads options as Go's pflag does, and moves `next` to the first word that is none.
std::vector<Option> take_options(const Line& line, std::size_t& next, std::string_view flags,
                                 std::string_view letters) {
  std::vector<Option> options;
  const auto following = [&] { return next < line.size() ? line[next++] : std::string(); };
  while (next < line.size() && line[next].size() > 1 && line[next].starts_with('-')) {
    const std::string& word = line[next++];
    if (word == "--") break;
    if (word.starts_with("--")) {
      const std::size_t equals = word.find('=');
      const std::string name = word.substr(0, equals);
      options.push_back({name, equals != word.npos     ? word.substr(equals + 1)
                               : is_among(name, flags) ? "true"
                                                       : following()});
      continue;
    }
    for (std::size_t i = 1; i < word.size(); ++i) {
      const std::string name{'-', word[i]};
      const std::string rest = word.substr(i + 1);
      if (letters.find(word[i]) != letters.npos && !rest.starts_with('=')) {
        options.push_back({name, "true"});
        continue;
      }
      options.push_back(
          {name, rest.empty() ? following() : rest.substr(rest.starts_with('=') ? 1 : 0)});
      break;
    }
  }
  return options;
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
  for (const auto& [name, value] : take_options(line, next, kRunFlags, kRunLetters)) {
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
  const auto is_engine = [](const std::string& word) {
    return is_among(base_name(word), kEngines);
  };
  const auto last =
      is_among(base_name(command.front()), kPrefixes) ? command.end() : command.begin() + 1;
  // A prefix's own option can be such a name too, as in `sudo -u docker docker run`.
  for (auto word = command.begin(); (word = std::find_if(word, last, is_engine)) != last; ++word) {
    const std::string engine = base_name(*word);
    std::size_t next = word - command.begin() + 1;
    std::string verb = "compose";
    if (!engine.ends_with("-compose")) {
      take_options(command, next, kGlobalFlags, kGlobalLetters);
      if (next < command.size() && command[next] == "container") ++next;
      if (next == command.size()) break;
      verb = command[next++];
    }
    const std::optional<Kind> kind = kind_of(engine, verb, std::span(command).subspan(next));
    if (!kind) continue;
    EngineCommand found{
        .kind = *kind,
        .title = engine.ends_with("-compose") ? engine : fmt::format("{} {}", engine, verb),
        .options = next};
    if (kind == Kind::kRun || kind == Kind::kCreate) read_run_options(command, found);
    return found;
  }
  return std::nullopt;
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
