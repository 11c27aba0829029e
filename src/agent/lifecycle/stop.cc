#include "agent/lifecycle/stop.h"

#include <sys/syscall.h>

#include <csignal>

#include "agent/lifecycle/members.h"
#include "base/text.h"
#include "mps/members.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kTimeToDie = 10s;

bool wait_for_all(const std::set<Process>& members, Deadline deadline) {
  return std::all_of(members.begin(), members.end(),
                     [&](const Process& process) { return process.wait_until_gone(deadline); });
}

// pidfd_getfd gives the very descriptor, with its offset and its rights. Linux before 5.6 lacks it,
// and Yama denies it to a user's agent, so then the file is opened again. Root could so write to a
// file that the process may only read, and therefore takes only one of the slice's owner.
Fd stderr_of(const Process& process, uid_t owner) {
  constexpr long kPidfdGetfd = 438;
  Fd copy(static_cast<int>(syscall(kPidfdGetfd, process.watch().get(), STDERR_FILENO, 0)));
  if (copy) return copy;
  const Fd file(open(fmt::format("/proc/{}/fd/2", process.pid).c_str(), O_PATH | O_CLOEXEC));
  const auto status = file ? status_of("", AT_EMPTY_PATH, file.get()) : std::nullopt;
  if (!status || status->st_uid != owner || !process.alive()) return {};
  return Fd(open(fmt::format("/proc/self/fd/{}", file.get()).c_str(),
                 O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
}

}  // namespace

bool stop_processes(const StopOrder& order) {
  std::set<Process> members(order.known.begin(), order.known.end());
  const auto gather = [&]() -> const std::set<Process>& {
    order.whole_job ? gather_members(order.slice, members) : prune_members(order.slice, members);
    return members;
  };
  std::optional<Deadline> begun;  // from the first signal
  const auto terminate = [&](const std::function<const std::set<Process>&()>& find,
                             const std::set<Process>& found) {
    order.drain ? order.drain(find, SIGTERM) : void(find());
    for (const Process& process : found) {
      process.signal(SIGTERM);
      process.signal(SIGCONT);
    }
    if (!begun) begun.emplace(order.grace);
    return *begun;
  };
  // The job is gathered first, since its workers are no longer its descendants once it has gone.
  if (const auto& leader = order.slice.leader;
      order.main_only && leader && gather().contains(*leader)) {
    const std::set<Process> main{*leader};
    wait_for_all(main, terminate([&]() -> const std::set<Process>& { return main; }, main));
  }
  // All of them first, since a launcher passes the signal on to its workers.
  const Deadline grace = terminate(gather, members);
  // A handler may start processes of its own to clean up; they get what is left of the grace.
  while (!members.empty() && !grace.passed()) {
    wait_for_all(members, grace);
    gather();
  }

  const bool must_kill = !members.empty();
  for (std::optional<Deadline> limit; !members.empty(); gather()) {
    if (limit && limit->passed()) {
      throw Error(Code::kTimeout,
                  fmt::format("process {} of {} is still there after SIGKILL", members.begin()->pid,
                              order.slice.name),
                  "it is probably stuck in the driver; its slice is kept until it goes");
    }
    if (order.drain) order.drain(gather, SIGKILL);
    for (const Process& process : members) process.signal(SIGKILL);
    if (!limit) limit.emplace(kTimeToDie);
    wait_for_all(members, *limit);
  }
  return must_kill;
}

void tell_job(const Slice& slice, const Process& process, const std::string& text) {
  const std::string line = fmt::format("gpuslice: {}\n", printable(text));
  std::set<FileIdentity> told;
  for (const Process& listener : {slice.leader.value_or(process), process}) {
    const Fd stream = stderr_of(listener, slice.uid);
    if (stream && told.insert(identity_of(stream)).second &&
        Deadline(1s).wait_for(stream.get(), POLLOUT)) {
      std::ignore = write(stream.get(), line.data(), line.size());
    }
  }
}

void stop_own_mps(const Slice& ended, const std::vector<Process>& known_servers) {
  StopOrder order{.slice = ended, .known = known_servers, .whole_job = false, .grace = 2s};
  std::vector<Process> rest;
  for (const Process& server : known_servers) {
    if (const auto parent = parent_of(server); parent && mps::runs_mps(*parent)) {
      rest.push_back(*parent);
    }
  }
  // Servers first: they hold the GPU, and a daemon removes the shared memory of one that exits.
  stop_processes(order);
  std::ranges::copy(marked_processes(ended, mps::runs_mps), std::back_inserter(rest));
  if (rest.empty()) return;
  log("{}: stopping the MPS daemon that it left running", ended.name);
  order.known = std::move(rest);
  stop_processes(order);
}

}  // namespace gpuslice
