#include "containers/launch.h"

#include <sys/xattr.h>

#include "base/error.h"
#include "base/files.h"
#include "base/spawn.h"
#include "base/text.h"
#include "containers/command_line.h"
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

bool drops_the_slice(const Option& of_env) {
  const auto& [name, value] = of_env;
  return is_among(name, "- -i --ignore-environment") ||
         (is_among(name, "-u --unset") &&
          (value == kPreloadVariable || value == ledger::kSliceVariable)) ||
         (name == kPreloadVariable && value.find(kQuotaLibrary) == value.npos &&
          value.find(kPreloadVariable) == value.npos);
}

std::string path_to(const std::string& program) {
  if (program.find('/') != program.npos) return program;
  return find_program(program, variable("PATH").value_or("")).value_or("");
}

// The loader ignores LD_PRELOAD, and removes it, for a program that gains privileges.
bool gains_privileges(const std::string& program) {
  const std::string path = path_to(program);
  const auto status = status_of(path);
  return status &&
         (((status->st_mode & S_ISUID) != 0 && status->st_uid != getuid()) ||
          ((status->st_mode & S_ISGID) != 0 && status->st_gid != getgid()) ||
          (getuid() != 0 && getxattr(path.c_str(), "security.capability", nullptr, 0) > 0));
}

// The program that will take the rest of the command out of the slice.
std::optional<std::string> way_out(const Arguments& command) {
  const std::vector<Stage> stages = stages_of(command);
  // What goes on to ask for a slice of its own gets one, or is told that slices do not nest.
  if (stages.empty() || stages.back().program == "gpuslice") return std::nullopt;
  for (const Stage& stage : stages) {
    const Arguments rest(command.begin() + static_cast<std::ptrdiff_t>(stage.index) + 1,
                         command.end());
    const auto is_login = [](const std::string& word) { return is_among(word, "- -l --login"); };
    if (is_among(stage.program, "doas pkexec run0 ssh sudo systemd-run") ||
        (is_among(stage.program, "runuser su") && std::ranges::any_of(rest, is_login)) ||
        (stage.program == "env" && std::ranges::any_of(stage.options, drops_the_slice)) ||
        gains_privileges(command[stage.index])) {
      return stage.program;
    }
    // A shell becomes its last command, and then no process may be left whose stderr the agent can
    // reach.
    if (const Arguments last = last_command_of(stage, command); !last.empty()) return way_out(last);
  }
  return std::nullopt;
}

bool ends_in_a_static_program(const Arguments& command) {
  const std::vector<Stage> stages = stages_of(command);
  if (stages.empty()) return false;
  const Arguments last = last_command_of(stages.back(), command);
  return last.empty() ? is_static_program(path_to(command[stages.back().index]))
                      : ends_in_a_static_program(last);
}

bool has_drivers_cap(const Slice& slice) { return slice.cgroup && slice.cgroup->proven; }

}  // namespace

Entry command_entry(const Slice& slice, const Arguments& command, const Environment& inherited) {
  Entry entry = process_entry(slice, inherited);
  const bool needs_no_library = has_drivers_cap(slice) || slice.grants.front().gpu.is_instance();
  if (needs_no_library && (way_out(command) || ends_in_a_static_program(command))) {
    entry.variables.push_back(gpus_by_uuid(slice));
  }
  return entry;
}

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

std::optional<std::string> Launch::warning(const Slice& slice) const {
  const std::optional<std::string> program = engine_ ? std::nullopt : way_out(command_);
  if (!program) return std::nullopt;
  return fmt::format(
      "{0} drops the slice's variables, so {1} for what it runs; put 'gpuslice run' "
      "after {0} and its options",
      *program,
      has_drivers_cap(slice) ? "only the driver's cap on memory can hold"
                             : "the limits will not hold");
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
  if (is_a_client()) return {};
  return engine_ ? process_entry(slice, inherited) : command_entry(slice, command_, inherited);
}

}  // namespace gpuslice::containers
