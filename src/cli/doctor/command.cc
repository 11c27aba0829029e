#include <cstdio>
#include <memory>

#include "base/error.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/doctor/checks.h"

namespace gpuslice::cli {

void Findings::print(const char* level, const std::string& text, const std::string& fix) const {
  fmt::print("{:8} {}: {}\n", level, topic_, printable(text));
  if (!fix.empty()) fmt::print("{:8} fix: {}\n", "", printable(fix));
  std::fflush(stdout);
}

void Findings::warning(const std::string& text, const std::string& fix) const {
  print("warning", text, fix);
}

void Findings::problem(const std::string& text, const std::string& fix) {
  any_problem_ = true;
  print("problem", text, fix);
}

void Findings::line_to_add(const std::string& line) const {
  fmt::print("{:12} {}\n", "", printable(line));
}

void add_doctor_command(Parser& program) {
  const auto slurm = std::make_shared<bool>(false);
  Parser command = program.subcommand("doctor", "Check this machine, and say how to fix it");
  command.flag("--slurm", *slurm, "Check slurm.conf and gres.conf too, and print the lines to add");
  command.footer("Exits 1 if it finds a problem; a warning is not one.");
  command.action([slurm]() -> int {
    Findings findings;
    const std::vector<GpuStatus> gpus = check_machine(findings);
    if (*slurm) check_slurm(findings, gpus);
    std::fflush(stdout);
    _exit(findings.any_problem() ? 1 : 0);  // not by return: a thread may be stuck in the driver
  });
}

}  // namespace gpuslice::cli
