#include "cli/commands.h"

namespace gpuslice::cli {

void add_setup_command(Parser& program) {
  [[maybe_unused]] Parser setup =
      program.subcommand("setup", "Make slices available in another program");
}

}  // namespace gpuslice::cli
