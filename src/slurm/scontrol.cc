#include "slurm/scontrol.h"

#include <array>

#include "base/error.h"
#include "base/files.h"
#include "base/process.h"
#include "base/spawn.h"
#include "base/text.h"
#include "slurm_conf/hostlist.h"
#include "slurm_conf/node.h"

namespace gpuslice::slurm {
namespace {

// A hook has no PATH. The scontrol that goes with the daemon that started us is in its prefix.
std::string find_scontrol() {
  std::string directories;
  for (auto above = parent_of(Process::self()); above; above = parent_of(*above)) {
    std::array<char, PATH_MAX> program{};
    const std::string link = fmt::format("/proc/{}/exe", above->pid);
    if (above->uid() != 0U || readlink(link.c_str(), program.data(), program.size() - 1) <= 0) {
      break;
    }
    const std::string directory = parent_path(program.data());
    if (base_name(directory) == "sbin") directories += parent_path(directory) + "/bin:";
  }
  directories += "/usr/local/bin:/usr/bin";
  if (auto found = find_program("scontrol", directories)) return *std::move(found);
  throw Error(Code::kSystem, "there is no scontrol in " + directories,
              "install Slurm's client programs on this node");
}

std::string scontrol(std::vector<std::string> arguments, Deadline deadline) {
  const std::string shown = "scontrol " + arguments[0] + " " + arguments[1];
  Command command{std::move(arguments)};
  command.arguments.insert(command.arguments.begin(), find_scontrol());
  command.environment.set("SLURM_CONF", find_slurm_conf());
  Outcome outcome = run(command, deadline);
  if (outcome.status == 0) return std::move(outcome.out);
  throw Error(Code::kNotFound,
              outcome.status ? fmt::format("'{}' failed: {}", shown, trim(outcome.err))
                             : fmt::format("'{}' did not answer in time", shown),
              "check that slurmctld answers, and submit the job again");
}

std::vector<std::string> show_job(const std::string& name, Deadline deadline) {
  return split(scontrol({"show", "job", name, "--details"}, deadline), '\n');
}

// The ID of an array's last task, or of a heterogeneous job's first part, stands for them all.
// Returns the job's own name if it is one of those: "12_3" or "12+0".
std::optional<std::string> narrower_name(JobId job, const std::vector<std::string>& listing) {
  const auto is_heading = [&](const std::string& line) {
    return line.starts_with(fmt::format("JobId={} ", job));
  };
  if (std::ranges::count_if(listing, is_heading) != 1) return std::nullopt;
  const std::vector<std::string> fields = words(*std::ranges::find_if(listing, is_heading), " =");
  if (fields.size() < 6 || fields[3] != std::to_string(job) || !parse_integer<JobId>(fields[5])) {
    return std::nullopt;
  }
  if (fields[2] == "ArrayJobId") return fields[3] + "_" + fields[5];
  if (fields[2] == "HetJobId") return fields[3] + "+" + fields[5];
  return std::nullopt;
}

}  // namespace

// scontrol prints a job's name and comment as they are, newlines and all, so they can hold lines
// that look like the one wanted. They cannot take the real one away, so a lone one is real.
std::string allocated_gres(JobId job, const std::string& node, Deadline deadline) {
  constexpr std::string_view kNodes = "Nodes=";
  constexpr std::string_view kGres = "GRES=";
  std::vector<std::string> listing = show_job(std::to_string(job), deadline);
  if (const auto name = narrower_name(job, listing)) listing = show_job(*name, deadline);
  std::vector<std::string> found;
  for (const std::string& line : listing) {
    const std::vector<std::string> fields = words(line);
    if (fields.size() >= 4 && fields[0].starts_with(kNodes) && fields[3].starts_with(kGres) &&
        hostlist_contains(fields[0].substr(kNodes.size()), node)) {
      found.push_back(fields[3].substr(kGres.size()));
    }
  }
  if (found.size() == 1) return found.front();
  throw Error(Code::kInvalid,
              fmt::format("scontrol shows {} allocations for it on {}", found.size(), node),
              "submit it again, with no line breaks in its name, comment or paths");
}

void drain(const std::string& node, const std::string& reason) {
  scontrol({"update", "NodeName=" + node, "State=DRAIN", "Reason=" + printable(reason)},
           Deadline(20s));
}

}  // namespace gpuslice::slurm
