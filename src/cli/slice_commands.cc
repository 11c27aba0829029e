// The commands that act on a running slice.
#include <memory>

#include "cli/commands.h"
#include "cli/suggestions.h"
#include "client/client.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

constexpr const char* kNameHelp = "The slice, as 'gpuslice ls' names it";

int print_notes(const std::vector<std::string>& notes) {
  for (const std::string& note : notes) remark(note, STDOUT_FILENO);
  return 0;
}

}  // namespace

void add_set_command(Parser& program) {
  const auto change = std::make_shared<protocol::Resize>();
  Parser command = program.subcommand("set", "Change a running slice's memory or compute");
  command.argument("NAME", change->name, kNameHelp);
  command.suggest("NAME", slice_names);
  command.option(
      "--memory", "SIZE", [change](const std::string& text) { change->memory = parse_size(text); },
      "Memory on each of its GPUs");
  command.option(
      "--compute", "PCT",
      [change](const std::string& text) { change->compute = parse_compute(text); },
      "Percent of each GPU's compute");
  command.action([change] { return print_notes(Client().resize(*change)); });
}

void add_stop_command(Parser& program) {
  const auto name = std::make_shared<std::string>();
  Parser command = program.subcommand("stop", "End a job without harming its neighbours");
  command.argument("NAME", *name, kNameHelp);
  command.suggest("NAME", slice_names);
  command.footer("The job gets SIGTERM, and SIGKILL after a grace time (10s unless configured).");
  command.action([name] { return print_notes(Client().stop(*name)); });
}

}  // namespace gpuslice::cli
