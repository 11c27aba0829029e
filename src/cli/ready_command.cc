#include <memory>

#include "cli/commands.h"
#include "cli/slice_options.h"
#include "client/client.h"
#include "config/config.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

struct Ready {
  std::optional<std::string> file;
  std::optional<Milliseconds> wait;
};

// Why `wanted` (or, with none, whatever the agent was given) is not in force.
std::vector<std::string> shortfalls(const protocol::Configuration& agent,
                                    const std::optional<Settings>& wanted) {
  std::vector<std::string> reasons;
  if (wanted && !agent.fingerprint.empty() && agent.fingerprint != fingerprint(*wanted)) {
    reasons = differences(*wanted, agent.settings);
    if (agent.rejected) reasons.push_back("the agent rejected its file: " + *agent.rejected);
  }
  reasons.insert(reasons.end(), agent.pending.begin(), agent.pending.end());
  if (agent.fingerprint.empty()) reasons.emplace_back("no configuration is in force yet");
  return reasons;
}

int check(const Ready& ready) {
  std::optional<Settings> wanted;
  if (ready.file) wanted = settings_of(load_config(*ready.file));
  const Deadline deadline(ready.wait.value_or(0ms));
  protocol::Configuration agent;
  std::vector<std::string> reasons;
  const auto is_ready = [&] {
    try {
      // We may be waiting for a system agent to appear, so the directory is chosen anew each time.
      const Client client(StateDirectory::for_client(), StartAgent::kNever);
      agent = client.configuration(Deadline(std::clamp<Milliseconds>(deadline.left(), 2s, 10s)));
      reasons = shortfalls(agent, wanted);
    } catch (const Error& error) {
      reasons = {error.what()};
    }
    return reasons.empty();
  };
  if (deadline.ask_until(is_ready, 100ms)) {
    remark(fmt::format("ready: configuration {} is in force", agent.fingerprint), STDOUT_FILENO);
    return 0;
  }
  for (const std::string& reason : reasons) remark("gpuslice: not ready: " + reason);
  return 1;
}

}  // namespace

void add_ready_command(Parser& program) {
  const auto ready = std::make_shared<Ready>();
  Parser command = program.subcommand("ready", "Exit 0 only if a configuration is in force");
  command.option("--config", "FILE", ready->file, "This very one, and not just the agent's own");
  add_wait_option(command, ready->wait, "Wait until it is; --wait=TIME gives up after TIME");
  command.action([ready] { return check(*ready); });
}

}  // namespace gpuslice::cli
