// `gpuslice setup containers`, and the hooks that it installs. Those are not for people, and are
// not listed.
#include <memory>

#include "base/files.h"
#include "base/installation.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/slice_options.h"
#include "client/client.h"
#include "containers/hook.h"
#include "containers/names.h"
#include "containers/options.h"
#include "containers/setup.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

// The same parser as that of `gpuslice run`, so that the two have the same options.
Request request_from(const containers::OciContainer& container, const Demand& device) {
  std::vector<std::string> arguments = containers::options_in(container.options.value_or(""));
  arguments.insert(arguments.begin(), "gpuslice run");
  Request request;
  std::optional<Error> failure;
  bool is_parsed = false;
  run_program(arguments.front(), "", static_cast<int>(arguments.size()),
              exec_array(arguments).data(), [&](Parser& parser) {
                add_request_options(parser, request);
                parser.divert_failures([&](const Error& error) { failure = error; });
                parser.action([&] {
                  is_parsed = true;
                  return 0;
                });
              });
  const auto refuse = [&](const std::string& cause, const std::string& next_step) {
    throw Error(
        Code::kInvalid,
        fmt::format("in the container's options '{}': {}", container.options.value_or(""), cause),
        next_step);
  };
  if (failure) refuse(failure->cause(), failure->next_step());
  if (!is_parsed) refuse("they describe no slice", "see 'gpuslice run --help'");
  Demand& demand = request.demand;
  if (!device.memory && !device.share) {
    // A misspelt variable must not book a whole GPU.
    if (arguments.size() > 1) return request;
    throw Error(
        Code::kInvalid, fmt::format("{} needs a size", containers::kCustomDevice),
        fmt::format("give one as in --env {}='--memory 1.5G'", containers::kOptionsVariable));
  }
  if (demand.memory || demand.share) {
    refuse("its device has a size already",
           fmt::format("use --device {}", containers::kCustomDevice));
  }
  demand.memory = device.memory;
  demand.share = device.share;
  return request;
}

void add_hooks(Parser& program) {
  const auto device = std::make_shared<Demand>();
  Parser oci = program.subcommand(containers::kOciHookCommand, "");
  add_demand_options(oci, *device);
  oci.divert_failures(
      [](const Error& error) { containers::tell_engine("gpuslice: " + printable(error.what())); });
  oci.action([device] {
    const containers::OciContainer container = containers::read_container(stdin);
    containers::give_slice(container, request_from(container, *device),
                           StateDirectory::for_system());
    return 0;
  });

  program.subcommand(containers::kEnrootHookCommand, "").action([] {
    fmt::print("{}", containers::enroot_fstab());
    return 0;
  });
}

int set_up_containers() {
  for (const std::string& path : containers::set_up()) fmt::print("Wrote {}\n", path);
  fmt::print("Try: docker run --rm --gpus all --device gpuslice.io/memory=4g ubuntu nvidia-smi\n");
  const std::string hook = installed_program("gpuslice");
  if (const auto status = status_of(hook); status && status->st_uid != 0) {
    remark(fmt::format(
        "gpuslice: warning: engines will run {} as root, and its owner can change it", hook));
  }
  const StateDirectory state = StateDirectory::for_system();
  if (!state.allows_agent_on_demand() && !status_of(state.socket())) {
    remark("gpuslice: containers need the system's agent; run 'systemctl enable --now gpusliced'");
  }
  return 0;
}

}  // namespace

void add_container_commands(Parser& program, Parser& setup) {
  add_hooks(program);
  const auto remove = std::make_shared<bool>(false);
  Parser command = setup.subcommand("containers", "Give Docker, podman and Enroot slices");
  command.flag("--remove", *remove, "Undo it; running containers keep their slices");
  command.footer(
      "Writes CDI devices such as gpuslice.io/memory=4g and gpuslice.io/share=1of4\n"
      "to /etc/cdi, and a hook for Enroot if that is installed. It needs root.");
  command.action([remove] {
    if (!*remove) return set_up_containers();
    for (const std::string& path : containers::remove_setup()) fmt::print("Removed {}\n", path);
    return 0;
  });
}

}  // namespace gpuslice::cli
