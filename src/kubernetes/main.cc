#include <csignal>

#include "base/files.h"
#include "kubernetes/keeper/keeper.h"
#include "kubernetes/plugin/plugin.h"
#include "ui/parser.h"

int main(int argc, char** argv) {
  using namespace gpuslice;
  std::signal(SIGPIPE, SIG_IGN);
  kubernetes::Node node;
  std::optional<std::string> own_shm;
  const auto path_option = [](cli::Parser& command, const char* name, auto& path,
                              const char* help) {
    command.option(
        name, "DIR", [&path](const std::string& given) { path = absolute_path(given); }, help);
  };
  static constexpr const char* kDirectoryHelp =
      "The plugin's files on the host [/var/lib/gpuslice]";
  return cli::run_program(
      "gpuslice-kubernetes", "Offers the agent's GPUs to Kubernetes, as slices.", argc, argv,
      [&](cli::Parser& program) {
        cli::Parser plugin = program.subcommand("plugin", "Run the device plugin");
        path_option(plugin, "--directory", node.directory, kDirectoryHelp);
        path_option(plugin, "--kubelet-directory", node.kubelet, "kubelet's [/var/lib/kubelet]");
        path_option(plugin, "--mps-shm", node.mps_shm,
                    "The host's path for the MPS daemons' /dev/shm [/dev/shm]");
        plugin.action([&] {
          run_plugin(node);
          return 0;
        });

        cli::Parser keeper = program.subcommand(
            "keeper", "Hold the MPS daemons, so that they outlive the agent's container");
        path_option(keeper, "--directory", node.directory, kDirectoryHelp);
        path_option(keeper, "--own-shm", own_shm,
                    "A directory made for the daemons' /dev/shm, to empty on uninstalling");
        keeper.action([&] {
          run_keeper(node, own_shm);
          return 0;
        });
      });
}
