#include <memory>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/doctor/checks.h"
#include "ui/remark.h"

namespace gpuslice::cli {

void Findings::print(const char* level, const std::string& text, const std::string& fix) const {
  remark(fmt::format("{:8} {}: {}", level, topic_, text), STDOUT_FILENO);
  if (!fix.empty()) remark(fmt::format("{:8} fix: {}", "", fix), STDOUT_FILENO);
}

void Findings::warning(const std::string& text, const std::string& fix) const {
  print("warning", text, fix);
}

void Findings::problem(const std::string& text, const std::string& fix) {
  any_problem_ = true;
  print("problem", text, fix);
}

void Findings::line_to_add(const std::string& line) const {
  remark(fmt::format("{:12} {}", "", line), STDOUT_FILENO);
}

void add_doctor_command(Parser& program) {
  const auto slurm = std::make_shared<bool>(false);
  Parser command = program.subcommand("doctor", "Check this machine, and say how to fix it");
  command.flag("--slurm", *slurm, "Check Slurm's configuration too, and print the lines to add");
  command.footer("Exits 1 if it finds a problem; a warning is not one.");
  command.action([slurm]() -> int {
    Findings findings;
    const std::vector<GpuStatus> gpus = check_machine(findings);
    if (*slurm) check_slurm(findings, gpus);
    _exit(findings.any_problem() ? 1 : 0);  // not by return: a thread may be stuck in the driver
  });
}

}  // namespace gpuslice::cli
