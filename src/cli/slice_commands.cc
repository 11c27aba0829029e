// The commands that act on a running slice.
#include <memory>

#include "cli/commands.h"
#include "cli/slice_options.h"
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

void add_suspend_command(Parser& program) {
  const auto name = std::make_shared<std::string>();
  Parser command = program.subcommand("suspend", "Move a job to host memory, and free its room");
  command.argument("NAME", *name, kNameHelp);
  command.suggest("NAME", slice_names);
  command.footer(
      "The job must have been started with --suspendable or --suspend-idle.\n"
      "Its CUDA calls wait until 'gpuslice resume'.");
  command.action([name] { return print_notes(Client().suspend(*name)); });
}

void add_resume_command(Parser& program) {
  const auto call = std::make_shared<protocol::Resume>();
  Parser command = program.subcommand("resume", "Bring a suspended job back to its GPUs");
  command.argument("NAME", call->name, kNameHelp);
  command.suggest("NAME", slice_names);
  add_wait_option(command, call->wait, "Queue for room; --wait=TIME gives up after TIME");
  command.action([call] {
    return print_notes(Client().resume(
        *call, [](const Delay& delay) { remark("gpuslice: waiting: " + delay.reason); }));
  });
}

}  // namespace gpuslice::cli
