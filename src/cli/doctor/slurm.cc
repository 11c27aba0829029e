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
#include "slurm_conf/node.h"

namespace gpuslice::cli {
namespace {

using slurm::has_item;
using slurm::Line;
using slurm::Node;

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

void check_hooks(Findings& findings, const Node& node) {
  const std::string ours = installed_program(kHookProgram);
  std::vector<std::string> unset;
  int in_place = 0;
  for (const std::string hook : {"Prolog", "Epilog", "TaskProlog"}) {
    const std::vector<std::string> programs = programs_of(node, hook);
    for (const std::string& program : programs) {
      if (!script_mentions(program, "nvidia-cuda-mps-control")) continue;
      findings.problem(fmt::format("the {} {} runs MPS itself", hook, program),
                       "remove it, or that part of it: a GPU can have only one MPS server");
    }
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
    indices.push_back(std::to_string(gpu->index));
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
    check_hooks(findings, node);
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
