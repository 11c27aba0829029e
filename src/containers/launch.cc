#include "containers/launch.h"

#include <sys/xattr.h>

#include "base/error.h"
#include "base/files.h"
#include "base/spawn.h"
#include "base/text.h"
#include "containers/gpus.h"
#include "containers/names.h"
#include "containers/options.h"
#include "entry/container.h"
#include "entry/library.h"
#include "ledger/terms.h"

namespace gpuslice::containers {
namespace {

using Arguments = std::vector<std::string>;

std::string shell_line(Arguments command) {
  for (std::string& word : command) word = shell_quote(word);
  return join(command, " ");
}

Arguments with_options(Arguments command, const EngineCommand& engine, const Arguments& options) {
  command.insert(command.begin() + static_cast<std::ptrdiff_t>(engine.options), options.begin(),
                 options.end());
  return command;
}

void require_foreground(const Arguments& command, const EngineCommand& engine,
                        const Arguments& options) {
  using enum EngineCommand::Kind;
  constexpr const char* kSetUp = "after 'sudo gpuslice setup containers'";
  const std::string setting = fmt::format("{}={}", kOptionsVariable, options_text(options));
  if (engine.has_device) {
    throw Error(Code::kInvalid,
                fmt::format("the container has a {} device, which gives it a slice", kVendor),
                "run it without 'gpuslice run': " + shell_line(command));
  }
  if (engine.kind == kRun || engine.kind == kEnrootStart || engine.mounts_slice) return;
  if (engine.kind == kDetachedRun || engine.kind == kCreate) {
    throw Error(Code::kInvalid,
                fmt::format("this '{}' returns before its container ends, and the slice would end "
                            "with it",
                            engine.title),
                fmt::format("{}, run: {}", kSetUp,
                            shell_line(with_options(
                                command, engine, {"--device", kCustomDevice, "--env", setting}))));
  }
  const std::string cause =
      fmt::format("the containers of '{}' would be outside the slice", engine.title);
  if (engine.kind == kCompose) {
    throw Error(Code::kInvalid, cause,
                fmt::format("{}, give each service 'devices: [{}]' and 'environment: [\"{}\"]', "
                            "and run: {}",
                            kSetUp, kCustomDevice, setting, shell_line(command)));
  }
  throw Error(Code::kInvalid, cause,
              fmt::format("{}, create the container with '--device {} --env {}', and run: {}",
                          kSetUp, kCustomDevice, shell_quote(setting), shell_line(command)));
}

// env's options, up to the command that it runs.
bool env_drops_the_slice(Arguments::const_iterator& word, Arguments::const_iterator end) {
  const auto is_ours = [](std::string_view name) {
    return name.ends_with(kPreloadVariable) || name.ends_with(ledger::kSliceVariable);
  };
  bool drops = false;
  for (; word != end && (word->starts_with('-') || word->find('=') != word->npos); ++word) {
    if (*word == "-u" || *word == "--unset" || *word == "-C" || *word == "--chdir") {
      if (++word == end) break;
      drops = drops || is_ours(*word);
    } else if (word->starts_with('-')) {
      drops = drops || *word == "-" || word->starts_with("-i") || word->starts_with("--ignore-e") ||
              is_ours(*word);
    } else if (word->starts_with(fmt::format("{}=", kPreloadVariable))) {
      drops = word->find(kQuotaLibrary) == word->npos;
    }
  }
  return drops;
}

// The loader ignores LD_PRELOAD, and removes it, for a program that gains privileges.
bool gains_privileges(const std::string& program) {
  const std::string path = program.find('/') != program.npos
                               ? program
                               : find_program(program, variable("PATH").value_or("")).value_or("");
  const auto status = status_of(path);
  return status &&
         (((status->st_mode & S_ISUID) != 0 && status->st_uid != getuid()) ||
          ((status->st_mode & S_ISGID) != 0 && status->st_gid != getgid()) ||
          (getuid() != 0 && getxattr(path.c_str(), "security.capability", nullptr, 0) > 0));
}

// The program at the head of the command that will take the rest of it out of the slice.
std::optional<std::string> way_out(const Arguments& command) {
  // What goes on to ask for a slice of its own gets one, or is told that slices do not nest.
  if (std::ranges::count(command, "gpuslice", base_name) != 0) return std::nullopt;
  for (auto word = command.begin(); word != command.end();) {
    const std::string& program = *word++;
    std::string name = base_name(program);
    if (name == "env") {
      if (env_drops_the_slice(word, command.end())) return name;
      continue;
    }
    const auto is_login = [](const std::string& option) {
      return option == "-" || option == "-l" || option == "--login";
    };
    const bool starts_afresh =
        std::ranges::count(words("doas pkexec run0 ssh sudo systemd-run"), name) != 0 ||
        ((name == "su" || name == "runuser") && std::any_of(word, command.end(), is_login));
    if (starts_afresh || gains_privileges(program)) return name;
    break;
  }
  return std::nullopt;
}

}  // namespace

Launch::Launch(Arguments command, const std::function<Arguments()>& options)
    : command_(std::move(command)), engine_(find_engine_command(command_)) {
  if (!engine_) return;
  require_foreground(command_, *engine_, options());
  if (engine_->mounts_slice) {
    engine_.reset();
  } else {
    library_mounts();  // A broken installation should not have to queue to be told.
  }
}

bool Launch::is_a_client() const { return engine_ && engine_->kind == EngineCommand::Kind::kRun; }

std::optional<std::string> Launch::warning() const {
  const std::optional<std::string> program = engine_ ? std::nullopt : way_out(command_);
  if (!program) return std::nullopt;
  return fmt::format(
      "{0} drops the slice's variables, so the limits will not hold for what it runs; put "
      "'gpuslice "
      "run' after {0} and its options",
      *program);
}

void Launch::amend(Request& request) const {
  if (!engine_ || !is_a_client()) return;
  request.container.emplace();
  if (auto given = given_gpus(engine_->gpus, {}, {}, Client()))
    request.demand.visible_gpus = std::move(given);
  request.demand.preferred_mode = kContainersMode;
  if (request.name.empty()) request.name = engine_->name.substr(0, kMaxNameLength);
}

Arguments Launch::command_in(const Slice& slice) const {
  if (!engine_) return command_;
  Arguments options;
  for (const Mount& mount : slice_mounts(slice.directory)) {
    options.emplace_back("--mount");
    options.push_back(is_a_client() ? mount_option(mount) : fstab_line(mount, ':'));
  }
  return with_options(command_, *engine_, options);
}

// A client leaves helpers behind that serve other containers too, and they must not bear the mark.
Entry Launch::entry_to(const Slice& slice, const Environment& inherited) const {
  return is_a_client() ? Entry() : process_entry(slice, inherited);
}

}  // namespace gpuslice::containers
