#include "base/environment.h"
#include "base/error.h"
#include "slurm/hooks.h"
#include "ui/parser.h"

namespace gpuslice::slurm {
namespace {

// Slurm gives a hook no arguments, so the environment has to tell which hook this is.
int run_hook() {
  const std::string context = variable("SLURM_SCRIPT_CONTEXT").value_or("");
  if (context == "prolog_slurmd") return prolog();
  if (context == "epilog_slurmd") return epilog();
  if (context == "prolog_task") return task_prolog();
  if (context == "gpuslice_spank_step") return step_prolog();
  throw Error(Code::kInvalid, "this program is for slurmd to run, as Prolog, Epilog and TaskProlog",
              "'gpuslice doctor --slurm' prints the lines for slurm.conf");
}

}  // namespace
}  // namespace gpuslice::slurm

int main(int argc, char** argv) {
  using namespace gpuslice;
  return cli::run_program(
      "gpuslice-slurm",
      "Slurm's Prolog, Epilog and TaskProlog: gives each mps or shard job an enforced slice.", argc,
      argv, [](cli::Parser& program) { program.action(slurm::run_hook); });
}
