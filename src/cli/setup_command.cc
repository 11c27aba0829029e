#include "cli/commands.h"
#include "cli/jupyter.h"

namespace gpuslice::cli {

void add_setup_command(Parser& program) {
  Parser setup = program.subcommand("setup", "Make slices available in another program");
  add_container_commands(program, setup);
  add_setup_jupyter(setup);
}

}  // namespace gpuslice::cli
