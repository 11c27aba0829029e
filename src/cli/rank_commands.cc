// The child processes of src/ranks. They are not for people, and are not listed.
#include <memory>

#include "cli/commands.h"
#include "nvidia/nvml.h"
#include "ranks/gpus.h"
#include "ranks/watcher.h"
#include "ui/remark.h"

namespace gpuslice::cli {

void add_rank_commands(Parser& program) {
  Parser survey = program.subcommand(ranks::kSurveyCommand, "");
  survey.divert_failures([](const Error& error) { remark(error.what()); });
  survey.action([] {
    for (const nvidia::Gpu& gpu : nvidia::discover_gpus()) {
      fmt::print("{} {} {} {}\n", gpu.uuid.text, gpu.index, gpu.capability,
                 gpu.instance ? gpu.instance->parent.text : "-");
    }
    return 0;
  });

  struct Watch {
    std::string roster, pipe_directory, membership;
  };
  const auto given = std::make_shared<Watch>();
  Parser watch = program.subcommand(ranks::kWatchCommand, "");
  watch.argument("ROSTER", given->roster, "");
  watch.argument("PIPE_DIRECTORY", given->pipe_directory, "");
  watch.argument("SEAT", given->membership, "");
  watch.action([given] {
    const auto membership = ranks::Membership::parse(given->membership);
    if (!membership)
      throw Error(Code::kInvalid, fmt::format("'{}' is not a seat", given->membership));
    ranks::watch({given->roster, given->pipe_directory}, *membership);
    return 0;
  });
}

}  // namespace gpuslice::cli
