#include "ranks/watcher.h"

#include <array>
#include <csignal>

#include "base/installation.h"

namespace gpuslice::ranks {

Fd start_watcher(const Roster& roster, const Membership& membership) {
  Fd channel = start_detached({{installed_program("gpuslice"), kWatchCommand, roster.path(),
                                roster.pipe_directory(), membership.text()},
                               mps::clean_environment()});
  char greeting = 0;
  if (!Deadline(30s).wait_for(channel.get(), POLLIN) || read(channel.get(), &greeting, 1) != 1) {
    throw Error(Code::kSystem, "the process that cleans up after this rank did not start",
                "reinstall gpuslice");
  }
  return channel;
}

void watch(const Roster& roster, const Membership& membership) {
  // Slurm and systemd signal every process of a job, and this one has to be the last to go.
  for (const int number : {SIGHUP, SIGINT, SIGPIPE, SIGTERM, SIGUSR1, SIGUSR2}) {
    signal(number, SIG_IGN);
  }
  if (write(STDIN_FILENO, "+", 1) != 1) return;  // The rank joins only after it has read this.

  try {
    roster.sweep();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank's own tidying comes first.
  }

  const Fd death = membership.process.watch();
  std::array<pollfd, 2> events{{{STDIN_FILENO, 0, 0}, {death.get(), POLLIN, 0}}};
  while (membership.process.alive()) {
    poll(events.data(), events.size(), death ? -1 : 200);
    if (events[0].revents == 0) continue;
    if (!roster.has(membership)) return;
    // The rank has hung up but is still on the roster, as after an exec. Only its death is left.
    events[0].fd = -1;
  }
  roster.leave(membership);
}

}  // namespace gpuslice::ranks
