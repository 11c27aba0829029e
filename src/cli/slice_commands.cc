// The commands that act on a running slice.
#include <future>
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

// Together, so that their graces do not add up. A name that is wrong does not spare the rest.
int stop_each(const std::vector<std::string>& names, const protocol::StopTerms& terms) {
  const Client agent;
  const auto policy =
      names.size() == 1 ? std::launch::deferred : std::launch::async | std::launch::deferred;
  std::map<std::string, std::future<std::vector<std::string>>> stops;
  for (const std::string& name : names) {
    if (!stops.contains(name))
      stops[name] = std::async(policy, [&] { return agent.stop(protocol::Stop{name, terms}); });
  }
  std::optional<Error> failure;
  for (auto& [name, stop] : stops) {
    try {
      print_notes(stop.get());
    } catch (const Error& error) {
      if (failure) remark(fmt::format("gpuslice: {}", failure->what()));
      failure = error;
    }
  }
  if (failure) throw Error(*failure);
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
  add_coded_errors_option(command);
  command.action([change] { return print_notes(Client().resize(*change)); });
}

void add_stop_command(Parser& program) {
  const auto call = std::make_shared<protocol::Stop>();
  const auto names = std::make_shared<std::vector<std::string>>();
  Parser command = program.subcommand("stop", "End jobs without harming their neighbours");
  command.arguments("NAME", *names, "The slices, as 'gpuslice ls' names them");
  command.suggest("NAME", slice_names);
  command.flag("--all", call->all, "All of your own, running or queued");
  command.option(
      "--grace", "TIME",
      [call](const std::string& text) { call->terms.grace = parse_duration(text); },
      "How long they may take to end (10s unless configured)");
  command.flag("--main-only", call->terms.main_only,
               "Leave a job's other processes alone until its command ends");
  add_coded_errors_option(command);
  command.footer("A job gets SIGTERM, and SIGKILL after the grace.");
  command.check([call, names] {
    if (call->all == names->empty()) return;
    throw Error(Code::kInvalid, call->all ? "--all takes no NAME" : "NAME is required",
                "give one or more names, or --all");
  });
  command.action([call, names] {
    return call->all ? print_notes(Client().stop(*call)) : stop_each(*names, call->terms);
  });
}

void add_suspend_command(Parser& program) {
  const auto name = std::make_shared<std::string>();
  Parser command = program.subcommand("suspend", "Move a job to host memory, and free its room");
  command.argument("NAME", *name, kNameHelp);
  command.suggest("NAME", slice_names);
  command.footer(
      "The job must have been started with --suspendable or --suspend-idle.\n"
      "Its CUDA calls wait until 'gpuslice resume'.");
  add_coded_errors_option(command);
  command.action([name] { return print_notes(Client().suspend(*name)); });
}

void add_resume_command(Parser& program) {
  const auto call = std::make_shared<protocol::Resume>();
  Parser command = program.subcommand("resume", "Bring a suspended job back to its GPUs");
  command.argument("NAME", call->name, kNameHelp);
  command.suggest("NAME", slice_names);
  add_wait_option(command, call->wait, "Queue for room; --wait=TIME gives up after TIME");
  add_coded_errors_option(command);
  command.action([call] {
    return print_notes(Client().resume(
        *call, [](const Delay& delay) { remark("gpuslice: waiting: " + delay.reason); }));
  });
}

}  // namespace gpuslice::cli
