#include "ranks/rank.h"

#include <sys/socket.h>

#include "base/cold_start.h"
#include "base/files.h"
#include "base/text.h"
#include "entry/enclosing.h"
#include "mps/keeper.h"
#include "ranks/gpus.h"
#include "ranks/origin.h"
#include "ranks/watcher.h"

namespace gpuslice::ranks {
namespace {

constexpr const char* kVisibleVariable = "CUDA_VISIBLE_DEVICES";
constexpr const char* kPercentageVariable = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
constexpr Compute kOnePercent = kWholeGpu / 100;

constexpr Milliseconds kTimeToStart = 20s;
constexpr Milliseconds kTimeToAnswer = 10s;

// What a rank wants of its daemon.
struct Settings {
  std::vector<std::string> gpus;  // sorted UUIDs
  bool all_gpus = false;          // They were not chosen, so a daemon with fewer will do.
  int thread_percentage = 0;

  std::string text() const { return fmt::format("{} {}", thread_percentage, join(gpus, ",")); }
};

// Rounded down as a slice's is, since only whole numbers are known to work in a client's variable.
int whole_percentage(double given) {
  if (given == 0 || (given >= 1 && given <= 100)) return static_cast<int>(given);
  throw Error(Code::kInvalid, "an MPS thread percentage must be from 1 to 100");
}

// The pipe directory of the enclosing slice's daemon; nothing where the ranks may start their own.
std::optional<std::string> daemon_of_slice() {
  const auto terms = enclosing_slice();
  if (!terms || terms->allows_own_mps()) return std::nullopt;
  if (terms->mode == ledger::Mode::kOverlap) return terms->mps_pipe_directory.data();
  throw Error(
      Code::kMps,
      fmt::format("the slice '{}' is isolated, so it has no MPS daemon", terms->name.data()),
      "start it with --mode overlap");
}

std::vector<std::string> usable_gpus(const Gpus& machine, const std::vector<std::string>& ids) {
  std::vector<std::string> uuids = machine.select(Environment::current(), ids);
  mps::require_programs();
  machine.require_capable(uuids);
  return uuids;
}

// Ranks that are given different GPUs get a daemon for each set: one daemon for all of them would
// have to cover GPUs that the first rank to arrive cannot know are the job's.
std::string choose_pipe_directory(const Options& options, const Settings& settings) {
  if (!options.pipe_directory.empty()) return absolute_path(options.pipe_directory);
  const auto inherited = variable(mps::kPipeVariable);
  if (options.name.empty() && inherited) return absolute_path(*inherited);
  const std::string job = options.name.empty() ? job_identity() : "name " + options.name;
  return Roster::private_pipe_directory(fmt::format("{} on {}", job, join(settings.gpus, ",")));
}

// One rank's turn under the roster's lock.
struct Admission {
  const Roster& roster;
  const mps::Daemon daemon;
  const Settings& settings;
  const Gpus& machine;

  void run() const {
    roster.throw_shared_failure(settings.text());
    try {
      if (!roster.anyone_inside()) replace_or_start();
      verify();
      roster.forget_failure();
    } catch (const Error& error) {
      // A recorded failure fails the ranks that come later too. kExists means only that this rank
      // wants other settings than the running daemon has, which says nothing about the others.
      if (error.code() != Code::kExists) roster.record_failure(error, settings.text());
      throw;
    }
  }

  mps::Presence presence() const { return daemon.presence(Deadline(kTimeToAnswer)); }

  bool has_failed() const {
    const mps::Presence found = presence();
    return found == mps::Presence::kAbsent || found == mps::Presence::kHung;
  }

  void replace_or_start() const {
    if (const auto own = roster.own_daemon()) {
      if (own->process && own->settings == settings.text() && !has_failed()) return;
      roster.stop_own_daemon();
    }
    if (daemon.instance() || is_alive(presence()))
      return;  // It is somebody else's, even if it is hung.

    roster.set_own_daemon(OwnDaemon{});
    const mps::Launch launch{settings.all_gpus ? std::vector<std::string>() : settings.gpus};
    if (daemon.start(launch, Deadline(kTimeToStart)) == mps::Started::kReused) {
      return roster.set_own_daemon(std::nullopt);
    }
    if (settings.thread_percentage != 0) {
      daemon.set_thread_percentage(mps::kDefault, settings.thread_percentage * kOnePercent,
                                   Deadline(kTimeToAnswer));
    }
    daemon.start_server(Deadline(kColdStart));  // A daemon answers even if no server can run.
    if (const auto running = daemon.instance()) {
      roster.set_own_daemon(OwnDaemon{running->process, settings.text()});
    }
  }

  void verify() const {
    const Deadline deadline(daemon.is_starting_server() ? kColdStart : kTimeToAnswer);
    const std::vector<mps::Server> servers = daemon.servers(deadline);
    const Compute offered = daemon.thread_percentage(
        servers.empty() ? mps::kDefault : mps::Scope(servers.front().pid), deadline);
    // Another's daemon is never changed, but a client's variable can take less than it offers.
    const Compute wanted = settings.thread_percentage * kOnePercent;
    const bool is_own = roster.own_daemon().has_value();
    if (wanted > offered || (wanted != 0 && wanted < offered && is_own)) {
      refuse(fmt::format("has a thread percentage of {}, where {} is wanted",
                         format_compute(offered), format_compute(wanted)));
    }

    const auto running = settings.all_gpus ? std::nullopt : daemon.instance();
    if (!running) return;
    const std::vector<std::string> covered = machine.select(running->process.environment());
    for (const std::string& uuid : settings.gpus) {
      if (std::ranges::count(covered, uuid) == 0) refuse("does not have " + uuid);
    }
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw Error(Code::kExists, fmt::format("the MPS daemon in {} {}", roster.pipe_directory(), why),
                "give every rank the same settings, or use another name or pipe directory");
  }
};

}  // namespace

void check_available(const std::vector<std::string>& gpus) {
  if (!daemon_of_slice()) usable_gpus(Gpus(), gpus);
}

Rank::Rank(const Options& options) {
  const auto set = [this](const char* name, const std::string& value) {
    variables_.push_back(fmt::format("{}={}", name, value));
  };
  const int percentage = whole_percentage(options.thread_percentage);
  if (cuda_has_started()) {
    throw Error(Code::kInvalid, "CUDA has already started in this process, so it cannot join MPS",
                "enter before the first CUDA call; torch.cuda.is_available() is one");
  }
  if (percentage != 0) set(kPercentageVariable, std::to_string(percentage));
  if (const auto pipe_directory = daemon_of_slice()) {
    set(mps::kPipeVariable, *pipe_directory);
    return;
  }

  const Gpus machine;
  Settings settings{usable_gpus(machine, options.gpus),
                    options.gpus.empty() && !variable(kVisibleVariable), percentage};
  // MPS numbers a daemon's GPUs afresh. UUIDs keep this rank's own numbering, in any order.
  if (!settings.all_gpus) set(kVisibleVariable, join(settings.gpus, ","));
  std::ranges::sort(settings.gpus);

  const mps::Daemon daemon({choose_pipe_directory(options, settings), options.log_directory});
  daemon.check_path();
  set(mps::kPipeVariable, daemon.site().pipe_directory);

  const Roster& roster = roster_.emplace(Roster::of(daemon.site().pipe_directory));
  watcher_ = start_watcher(roster, membership_);
  roster.join(membership_);
  try {
    const auto held = roster.lock();
    Admission{roster, daemon, settings, machine}.run();
    roster.admit(membership_);
  } catch (const Error&) {
    try {
      leave();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is the one to tell.
    }
    throw;
  }
}

void Rank::leave() {
  if (!roster_ || membership_.process.pid != getpid() || cuda_has_started()) return;
  roster_->leave(membership_);
  // Forked children have this socket too, so the watcher would not notice a mere close.
  shutdown(watcher_.get(), SHUT_RDWR);
}

}  // namespace gpuslice::ranks
