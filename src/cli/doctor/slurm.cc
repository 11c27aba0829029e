#include <glob.h>

#include <array>

#include "base/cold_start.h"
#include "base/error.h"
#include "base/files.h"
#include "base/installation.h"
#include "base/socket.h"
#include "base/text.h"
#include "cli/doctor/checks.h"
#include "client/client.h"
#include "config/config.h"
#include "containers/setup.h"
#include "slurm_conf/hostlist.h"
#include "slurm_conf/node.h"

namespace gpuslice::cli {
namespace {

using slurm::has_item;
using slurm::Line;
using slurm::Node;
using slurm::Plugin;

constexpr const char* kHookProgram = "gpuslice-slurm";
// A Prolog may wait for MPS to stop and to make a cold start, and for slurmctld.
constexpr Milliseconds kShortestTimeout = 60s + kColdStart;

// The files that Slurm would run for a hook, which may be given several times or as a pattern.
std::vector<std::string> programs_of(const Node& node, const std::string& hook) {
  std::vector<std::string> programs;
  for (const std::string& pattern : node.settings(hook)) {
    glob_t found{};
    glob(pattern.c_str(), GLOB_NOCHECK, nullptr, &found);
    programs.insert(programs.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
  }
  return programs;
}

// Outside comments.
bool script_mentions(const std::string& path, std::string_view word) {
  const std::string text = read_file(path).value_or("");
  return text.starts_with("#!") && std::ranges::any_of(split(text, '\n'), [&](const auto& line) {
           return line.find(word) < line.find('#');
         });
}

bool runs_our_hook(const std::string& path) {
  std::array<char, PATH_MAX> target{};
  if (access(path.c_str(), X_OK) != 0 || realpath(path.c_str(), target.data()) == nullptr) {
    return false;
  }
  return base_name(target.data()) == kHookProgram || script_mentions(path, kHookProgram);
}

std::string plugin_build_line(const std::string& library) {
  const std::string prefix = parent_path(parent_path(installed_program(kHookProgram)));
  return fmt::format("cc -shared -fPIC -o {} {}", shell_quote(library),
                     shell_quote(prefix + "/share/gpuslice/spank_gpuslice.c"));
}

std::vector<Plugin> plugins_of(const Node& node) {
  const std::string path = node.setting("PlugStackConfig").value_or("plugstack.conf");
  return slurm::read_plugstack(path.starts_with('/') ? path
                                                     : parent_path(node.gres_conf()) + "/" + path);
}

const Plugin* find_plugin(const std::vector<Plugin>& plugins, std::string_view name) {
  const auto found = std::ranges::find_if(plugins, [&](const Plugin& plugin) {
    return base_name(plugin.path).find(name) != std::string::npos;
  });
  return found != plugins.end() ? &*found : nullptr;
}

void check_own_plugin(Findings& findings, const Node& node, const Plugin& plugin) {
  const std::string program = plugin.arguments.empty() ? fmt::format("/usr/bin/{}", kHookProgram)
                                                       : plugin.arguments.front();
  if (plugin.path.starts_with('/') && access(plugin.path.c_str(), R_OK) != 0) {
    findings.problem(fmt::format("{} names {}, which is not there", plugin.place, plugin.path),
                     "build it");
    findings.line_to_add(plugin_build_line(plugin.path));
  } else if (!runs_our_hook(program)) {
    findings.problem(fmt::format("the plugin runs {}, which is not {}", program, kHookProgram),
                     fmt::format("end {} with {}", plugin.place, installed_program(kHookProgram)));
  } else {
    findings.ok(fmt::format("{} runs {} as a SPANK plugin", plugin.place, kHookProgram));
  }
  if (!plugin.is_required) {
    findings.problem("the plugin is optional, so jobs would have no limits if it did not load",
                     fmt::format("begin {} with 'required'", plugin.place));
  }
  for (const std::string hook : {"Prolog", "Epilog", "TaskProlog"}) {
    if (std::ranges::none_of(programs_of(node, hook), runs_our_hook)) continue;
    findings.problem(fmt::format("both the {} and the plugin run {}", hook, kHookProgram),
                     fmt::format("take it out of the {}", hook));
  }
}

void check_pyxis(Findings& findings, const Node& node, const Plugin& pyxis, const Plugin* ours) {
  if (ours == nullptr) {
    const std::string library = "/usr/local/lib/spank_gpuslice.so";
    findings.problem(
        fmt::format("{} loads Pyxis, and a TaskProlog makes every Pyxis job fail", pyxis.place),
        "use the SPANK plugin in place of the three hooks: build it, and add it before Pyxis in "
        "plugstack.conf");
    findings.line_to_add(plugin_build_line(library));
    findings.line_to_add(fmt::format("required {} {}", library, installed_program(kHookProgram)));
  } else if (ours > &pyxis) {
    findings.problem("Pyxis comes before gpuslice's plugin, so its containers get no slice",
                     fmt::format("move {} before {}", ours->place, pyxis.place));
  }
  if (const auto other = node.setting("TaskProlog");
      ours != nullptr && other && !runs_our_hook(*other)) {
    findings.warning(fmt::format("Slurm runs the TaskProlog {} inside Pyxis's containers", *other),
                     "mount it into them, or remove it");
  }
  const std::vector<std::string> hooks = containers::enroot_hook_paths();
  if (std::ranges::none_of(hooks,
                           [](const auto& path) { return access(path.c_str(), X_OK) == 0; })) {
    findings.problem("Enroot lacks gpuslice's hook, so Pyxis's containers get no slice",
                     "run 'gpuslice setup containers' as root on each GPU node");
  }
}

// What gives each job a /dev/shm of its own, if anything does.
std::optional<std::string> private_shm(const Node& node, const std::vector<Plugin>& plugins) {
  for (const Plugin& plugin : plugins) {
    if (std::ranges::count(plugin.arguments, "mount=/dev/shm") != 0) return plugin.place;
  }
  const std::string type =
      node.setting("NamespaceType").value_or(node.setting("JobContainerType").value_or(""));
  if (!type.ends_with("tmpfs")) return std::nullopt;
  const std::string path = parent_path(node.gres_conf()) + "/job_container.conf";
  std::string directories = "/tmp,/dev/shm";
  for (const Line& line : status_of(path) ? slurm::read_conf(path) : std::vector<Line>()) {
    const auto nodes = line.get("NodeName");
    if (nodes && !slurm::hostlist_contains(*nodes, node.name())) continue;
    directories = line.get("Dirs").value_or(directories);
  }
  return has_item(directories, "/dev/shm") ? std::optional(type) : std::nullopt;
}

void check_shm(Findings& findings, const Node& node, const std::vector<Plugin>& plugins) {
  if (const auto cause = node.count_of("mps") > 0 ? private_shm(node, plugins) : std::nullopt) {
    findings.warning(
        fmt::format("{} gives each job a private /dev/shm, and MPS's clients may need the server's",
                    *cause),
        "leave /dev/shm out of it (Dirs=/tmp in job_container.conf), or use shards in place of "
        "mps");
  }
}

void check_hooks(Findings& findings, const Node& node) {
  const std::string ours = installed_program(kHookProgram);
  std::vector<std::string> unset;
  int in_place = 0;
  for (const std::string hook : {"Prolog", "Epilog", "TaskProlog"}) {
    const std::vector<std::string> programs = programs_of(node, hook);
    if (programs.empty()) {
      unset.push_back(hook);
    } else if (std::ranges::any_of(programs, runs_our_hook)) {
      ++in_place;
    } else {
      findings.problem(
          fmt::format("the {} {} does not run {}", hook, programs.front(), kHookProgram),
          fmt::format("end that script with 'exec {}', or put this in its place", ours));
      findings.line_to_add(fmt::format("{}={}", hook, ours));
    }
  }
  if (!unset.empty()) {
    findings.problem(fmt::format("there is no {}, so nothing is enforced", join(unset, " or ")),
                     "install gpuslice on every node, those with no GPU too; then add to "
                     "slurm.conf, and run 'scontrol reconfigure'");
    for (const std::string& hook : unset) findings.line_to_add(fmt::format("{}={}", hook, ours));
  }
  if (in_place == 3) findings.ok(fmt::format("Prolog, Epilog and TaskProlog run {}", kHookProgram));
}

void check_ways_in(Findings& findings, const Node& node) {
  for (const std::string hook : {"Prolog", "Epilog", "TaskProlog"}) {
    for (const std::string& program : programs_of(node, hook)) {
      if (!script_mentions(program, "nvidia-cuda-mps-control")) continue;
      findings.problem(fmt::format("the {} {} runs MPS itself", hook, program),
                       "remove it, or that part of it: a GPU can have only one MPS server");
    }
  }
  const std::vector<Plugin> plugins = plugins_of(node);
  const Plugin* ours = find_plugin(plugins, "gpuslice");
  const Plugin* pyxis = find_plugin(plugins, "pyxis");
  if (ours != nullptr) check_own_plugin(findings, node, *ours);
  if (pyxis != nullptr) check_pyxis(findings, node, *pyxis, ours);
  if (ours == nullptr && pyxis == nullptr) check_hooks(findings, node);
  check_shm(findings, node, plugins);
}

void check_timeout(Findings& findings, const Node& node) {
  const auto shorter = std::min(node.timeout("Prolog"), node.timeout("Epilog"));
  if (shorter >= kShortestTimeout) return;
  findings.warning(shorter
                       ? fmt::format("a prolog timeout of {} can cut short the recovery of MPS",
                                     format_duration(*shorter))
                       : "there is no prolog timeout, so a hook that hangs holds its job for ever",
                   "set in slurm.conf");
  findings.line_to_add("PrologEpilogTimeout=120");
}

void check_scheduling(Findings& findings, const Node& node, const std::string& kind) {
  const std::string types = node.setting("GresTypes").value_or("gpu");
  if (!has_item(types, kind)) {
    findings.problem("GresTypes does not list " + kind, "set in slurm.conf");
    findings.line_to_add(fmt::format("GresTypes={},{}", types, kind));
  }
  if (const auto select = node.setting("SelectType"); select && !select->ends_with("cons_tres")) {
    findings.problem(fmt::format("{} cannot schedule {}", *select, kind), "set in slurm.conf");
    findings.line_to_add("SelectType=select/cons_tres");
  }
}

void check_sharing(Findings& findings, const Node& node) {
  const std::int64_t gpus = node.count_of("gpu");
  const bool has_mps = node.count_of("mps") > 0;
  const bool has_shards = node.count_of("shard") > 0;
  if (has_mps && has_shards) {
    findings.problem(
        fmt::format("{} has mps together with shards, so Slurm books each GPU twice", node.name()),
        "keep only one of them in the node's Gres= and in gres.conf");
  }
  if (has_mps || has_shards) {
    check_scheduling(findings, node, has_mps ? "mps" : "shard");
  } else {
    findings.warning(
        fmt::format("{} has neither mps nor shards, so no job can ask for a fraction", node.name()),
        "add mps (or else shard) to GresTypes, and to the node's line in slurm.conf");
    findings.line_to_add(fmt::format("Gres={},mps:{}", node.gres(), 100 * gpus));
  }

  const std::vector<Line> lines = node.lines_of("mps");
  const auto is_all_sharing = [](const Line& line) {
    return has_item(line.get("Flags").value_or(""), "all_sharing");
  };
  if ((has_mps || !has_shards) && gpus > 1 && !std::ranges::any_of(lines, is_all_sharing)) {
    const std::string text = "with no all_sharing, only one GPU at a time takes mps jobs";
    if (!lines.empty()) {
      return findings.warning(text, "add Flags=all_sharing to " + lines.front().place);
    }
    findings.warning(text, "add to " + node.gres_conf());
    findings.line_to_add(fmt::format("NodeName={} Name=mps Count={} Flags=all_sharing", node.name(),
                                     has_mps ? node.count_of("mps") : 100 * gpus));
  }
}

void check_gpu_lines(Findings& findings, const Node& node, const std::vector<GpuStatus>& present) {
  const std::vector<Line> lines = node.lines_of("gpu");
  if (lines.empty() && !node.detects_gpus()) {
    findings.problem(
        fmt::format("{} gives no File= for the GPUs of {}", node.gres_conf(), node.name()),
        "add this to it, or AutoDetect=nvml");
    return findings.line_to_add(
        fmt::format("NodeName={} Name=gpu Type=nvidia File=/dev/nvidia[0-{}]", node.name(),
                    node.count_of("gpu") - 1));
  }
  for (const Line& line : lines) {
    if (line.get("Type") || line.get("Cores")) continue;
    findings.problem(
        fmt::format("{} has no Type=, without which Slurm 22.05 gives out a shared GPU whole too",
                    line.place),
        "add one, such as Type=a100, and name it in slurm.conf too: Gres=gpu:a100:N");
  }
  if (present.empty()) return;
  std::vector<std::string> indices;
  for (const GpuStatus* gpu : node.gpus_by_id(present)) {
    if (gpu == nullptr) {
      return findings.problem(
          fmt::format("Slurm's GPU {} matches none of the {} that the driver has", indices.size(),
                      present.size()),
          fmt::format("make File= in {} and Gres= in slurm.conf agree with /dev/nvidia*",
                      node.gres_conf()));
    }
    indices.push_back(gpu->index.text());
  }
  findings.ok("Slurm's GPUs, in order, are nvidia-smi's " + join(indices, ","));
}

void check_system_agent(Findings& findings, const Node& node) {
  const StateDirectory state = StateDirectory::for_system();
  const Fd socket = connect_to(state.socket(), Deadline(1s));
  if (!socket || listener_of(socket.get(), state.socket()) != 0) {
    if (!node.shares_gpus()) return;
    return findings.problem(
        fmt::format("root has no agent at {}, so a GPU job would drain this node", state.path()),
        "run 'systemctl enable --now gpusliced' as root");
  }
  const Settings settings = Client(state, StartAgent::kNever).configuration(Deadline(5s)).settings;
  if (config_of(settings).every_user.slices == 0) return;
  findings.problem("any user can take GPUs from Slurm's jobs with 'gpuslice run'",
                   "add under 'gpuslice:' in /etc/gpuslice/config.yaml");
  findings.line_to_add("limits: {everyUser: {slices: 0}, users: {root: {}}}");
}

}  // namespace

void check_slurm(Findings& findings, const std::vector<GpuStatus>& gpus) {
  findings.begin("Slurm");
  try {
    const std::string conf = slurm::find_slurm_conf();
    const Node node(conf, variable("SLURMD_NODENAME"));
    check_ways_in(findings, node);
    check_timeout(findings, node);
    if (node.count_of("gpu") == 0) {
      return findings.problem(
          fmt::format("{} gives {} no GPUs", conf, node.name()),
          "add Gres=gpu:TYPE:COUNT to its NodeName line, or set SLURMD_NODENAME");
    }
    findings.ok(fmt::format("{} gives {} Gres={}", conf, node.name(), node.gres()));
    check_sharing(findings, node);
    check_gpu_lines(findings, node, gpus);
    check_system_agent(findings, node);
  } catch (const Error& error) {
    findings.problem(error.cause(), error.next_step().empty()
                                        ? "make it readable, or set SLURM_CONF to the right file"
                                        : error.next_step());
  }
}

}  // namespace gpuslice::cli
