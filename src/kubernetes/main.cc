#include <csignal>

#include "base/files.h"
#include "base/text.h"
#include "kubernetes/dra/driver.h"
#include "kubernetes/keeper/keeper.h"
#include "kubernetes/plugin/plugin.h"
#include "ui/parser.h"

namespace {

int parse_minor(const std::string& version) {
  using namespace gpuslice;
  const auto minor =
      version.starts_with("1.") ? parse_integer<int>(version.substr(2)) : std::nullopt;
  if (minor) return *minor;
  throw Error(Code::kInvalid,
              fmt::format("'{}' is not a version of Kubernetes", printable(version)),
              "write it as 1.34");
}

}  // namespace

int main(int argc, char** argv) {
  using namespace gpuslice;
  std::signal(SIGPIPE, SIG_IGN);
  kubernetes::Node node;
  std::optional<std::string> own_shm;
  kubernetes::dra::Options dra_options;
  const auto path_option = [](cli::Parser& command, const char* name, auto& path,
                              const char* help) {
    command.option(
        name, "DIR", [&path](const std::string& given) { path = absolute_path(given); }, help);
  };
  const auto add_node_options = [&](cli::Parser& command) {
    path_option(command, "--directory", node.directory,
                "The plugin's files on the host [/var/lib/gpuslice]");
    path_option(command, "--host-root", node.host_root,
                "Under which the host's /dev and CDI directories are mounted [/]");
  };
  const auto add_front_end_options = [&](cli::Parser& command) {
    add_node_options(command);
    path_option(command, "--kubelet-directory", node.kubelet, "kubelet's [/var/lib/kubelet]");
    path_option(command, "--mps-shm", node.mps_shm,
                "The host's path for the MPS daemons' /dev/shm [/dev/shm]");
  };
  return cli::run_program(
      "gpuslice-kubernetes", "Offers the agent's GPUs to Kubernetes, as slices.", argc, argv,
      [&](cli::Parser& program) {
        cli::Parser plugin = program.subcommand("plugin", "Run the device plugin");
        add_front_end_options(plugin);
        plugin.action([&] {
          run_plugin(node);
          return 0;
        });

        cli::Parser dra = program.subcommand("dra", "Run the DRA driver, in place of the plugin");
        add_front_end_options(dra);
        path_option(dra, "--service-account", dra_options.service_account,
                    "Holds its token and ca.crt [/var/run/secrets/kubernetes.io/serviceaccount]");
        dra.option(
            "--oldest-scheduler", "VERSION",
            [&](const std::string& version) {
              dra_options.oldest_scheduler = parse_minor(version);
            },
            "While a scheduler may be older than the API server, such as 1.34");
        dra.action([&] {
          kubernetes::dra::run_driver(node, dra_options);
          return 0;
        });

        cli::Parser keeper = program.subcommand(
            "keeper", "Hold the MPS daemons, so that they outlive the agent's container");
        add_node_options(keeper);
        path_option(keeper, "--own-shm", own_shm,
                    "A directory made for the daemons' /dev/shm, to empty on uninstalling");
        keeper.action([&] {
          run_keeper(node, own_shm);
          return 0;
        });
      });
}
