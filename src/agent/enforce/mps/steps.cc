#include "agent/enforce/mps/steps.h"

#include <sys/stat.h>

#include "agent/observe/probe.h"
#include "base/cold_start.h"
#include "base/error.h"
#include "base/files.h"
#include "mps/members.h"
#include "protocol/json.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kStartTimeout = 15s;
constexpr Milliseconds kStopTimeout = 4s;
constexpr Milliseconds kCheckTimeout = 3s;
constexpr Milliseconds kSecondLook = 3s;  // at a daemon that was silent, before it counts as hung
constexpr Milliseconds kGlance = 300ms;   // at a daemon that was busy, and probably still is
constexpr Bytes kNoMemoryLimit = 1024 * kGiB;
constexpr const char* kToldToQuit = "somebody has told it to quit";

// Containers have these mounted, so they stay from one daemon to the next unless the user changes.
void remove_if_anothers(const std::string& directory, uid_t uid) {
  if (const auto link = status_of(directory, AT_SYMLINK_NOFOLLOW); link && link->st_uid != uid) {
    remove_tree(directory);
  }
}

bool lists(const nvidia::Reading& reading, pid_t pid) {
  return std::any_of(reading.processes.begin(), reading.processes.end(),
                     [&](const nvidia::GpuProcess& process) { return process.pid == pid; });
}

// A server with no limit might report the GPU's size.
bool binds(const std::optional<mps::MemoryLimit>& limit, const nvidia::Gpu& gpu) {
  if (!limit || gpu.handle == nullptr) return false;
  const nvidia::Reading memory = nvidia::read_memory(gpu);
  return limit->at_least + limit->step <= memory.total - memory.reserved;
}

}  // namespace

std::string record_path_in(const std::string& directory, const protocol::DaemonRecord& record) {
  return fmt::format("{}/{}.json", directory, record.gpus.front().uuid.text);
}

std::string ManagedDaemon::record_path() const { return record_path_in(records_directory, record); }

void ManagedDaemon::save() const {
  make_directory(records_directory, 0700);
  replace_file(record_path(), protocol::encode(record));
}

std::string ManagedDaemon::with_log(const std::string& problem) const {
  std::string trouble = daemon.read_logs(logs_read).trouble;
  if (trouble.empty()) trouble = logged_trouble;
  if (trouble.empty() || problem.find(trouble) != std::string::npos) return problem;
  return fmt::format("{} (MPS logged: {})", problem, trouble);
}

bool ManagedDaemon::seems_disturbed() const {
  return daemon.has_lost_socket() || daemon.was_told_anything(logs_read);
}

void ManagedDaemon::take_exclusive_mode() {
  if (gpus.front().instance) return;  // The mode is its parent's, and MIG does not allow it.
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    record.gpus[i].compute_mode_found = static_cast<int>(nvidia::compute_mode(gpus[i]));
  }
  save();  // First, so that whoever comes after a crash knows what to put back.
  for (const nvidia::Gpu& gpu : gpus) {
    nvidia::set_compute_mode(gpu, nvidia::ComputeMode::kExclusiveProcess);
  }
}

void ManagedDaemon::bring_up(bool with_client) {
  const mps::Site& site = daemon.site();
  make_directory(parent_path(site.pipe_directory), 0755);
  if (site.account) remove_tree(site.pipe_directory);  // Its user may have spoilt it.
  remove_if_anothers(site.pipe_directory, record.uid);
  remove_if_anothers(site.log_directory, record.uid);
  logs_read = daemon.read_logs().end;
  save();
  if (record.exclusive) take_exclusive_mode();

  mps::Launch launch{.multi_user = record.multi_user};
  std::vector<nvidia::Reading> before;
  for (const nvidia::Gpu& gpu : gpus) {
    launch.gpus.push_back(gpu.uuid.text);
    before.push_back(nvidia::read_memory(gpu));
  }
  if (daemon.instance()) {  // left over, with no record
    daemon.stop(Deadline(kStopTimeout), 0ms);
    logs_read = daemon.read_logs().end;
  }
  is_vetted = true;
  daemon.start(launch, Deadline(kStartTimeout));
  if (with_client) {
    prove();
  } else {
    daemon.start_server(Deadline(kColdStart));
  }
  check();
  if (unreachable) throw Error(Code::kMps, "the new MPS daemon cannot be used: " + unasked);
  find_server_in_nvml(before);
  record.proven = true;
  save();
}

void ManagedDaemon::prove() {
  std::vector<GpuUuid> uuids;
  uuids.reserve(gpus.size());
  for (const nvidia::Gpu& gpu : gpus) uuids.push_back(gpu.uuid);
  if (notice_if_unreachable()) return;  // The client would run outside MPS.
  try {
    run_probe(uuids, daemon.site().pipe_directory, daemon.site().account);
  } catch (const Error&) {
    if (!notice_if_unreachable()) throw;
  }
  // A client that cannot reach the daemon runs on without it. One that can makes it start a server.
  if (const auto servers = ask_for_servers(); servers && servers->empty()) {
    throw Error(Code::kMps, "a test client ran without attaching to the daemon");
  }
}

// In a container NVML knows the server by another PID: the one that is new.
void ManagedDaemon::find_server_in_nvml(const std::vector<nvidia::Reading>& before) {
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    std::vector<pid_t> newcomers;
    for (const nvidia::GpuProcess& process : nvidia::read_memory(gpus[i]).processes) {
      if (!process.mps_client && !lists(before[i], process.pid)) newcomers.push_back(process.pid);
    }
    if (std::find(newcomers.begin(), newcomers.end(), record.server) != newcomers.end()) {
      record.gpus[i].server_nvml_pid = record.server;
    } else if (newcomers.size() == 1) {
      record.gpus[i].server_nvml_pid = newcomers.front();
    }
  }
}

void ManagedDaemon::tear_down() {
  daemon.stop(Deadline(kStopTimeout), 0ms);
  std::vector<protocol::DaemonRecord::Gpu> unrestored;
  std::exception_ptr failure;
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    const auto found = record.gpus[i].compute_mode_found;
    try {
      if (found && gpus[i].handle == nullptr) {
        throw Error(Code::kNotFound, gpus[i].uuid.text + " is no longer there");
      }
      if (found && nvidia::compute_mode(gpus[i]) != nvidia::ComputeMode(*found)) {
        nvidia::set_compute_mode(gpus[i], nvidia::ComputeMode(*found));
      }
    } catch (const Error&) {
      failure = std::current_exception();
      unrestored.push_back(record.gpus[i]);
    }
  }
  const std::string old_path = record_path();
  if (failure) {
    record.gpus = std::move(unrestored);
    record.proven = false;
    save();
  }
  if (!failure || record_path() != old_path) unlink(old_path.c_str());
  if (failure) std::rethrow_exception(failure);
}

void ManagedDaemon::give_up_on(std::string why) {
  unreachable = true;
  unasked = std::move(why);
}

// Returns whether it is unreachable, and still alive.
bool ManagedDaemon::notice_if_unreachable() {
  if (unreachable) return daemon.instance().has_value();
  // Such a daemon waits for its clients to leave. It may have been told before this agent started.
  const bool is_leaving =
      daemon.read_logs(is_vetted ? logs_read : mps::LogPosition{}).told_to_leave;
  if ((!is_leaving && !daemon.has_lost_socket()) || !daemon.instance()) return false;
  give_up_on(is_leaving ? kToldToQuit : "its socket has been removed");
  return true;
}

std::vector<mps::Server> ManagedDaemon::servers_in_sight() const {
  std::vector<mps::Server> servers;
  for (const Process& process : daemon.server_processes()) servers.push_back({process.pid});
  return servers;
}

// Nothing if the daemon can be neither asked nor seen.
std::optional<std::vector<mps::Server>> ManagedDaemon::ask_for_servers() {
  if (notice_if_unreachable()) return servers_in_sight();
  const bool glancing = !std::exchange(unasked, {}).empty();
  try {
    return daemon.servers(Deadline(glancing ? kGlance : kCheckTimeout));
  } catch (const Error& error) {
    if (notice_if_unreachable()) return servers_in_sight();
    if (error.code() == Code::kTimeout && glancing) return ask_for_servers();
    // A restart ends every client's work, so what is not the daemon's fault must not cause one. The
    // time may have gone on waiting for a turn, and not for the daemon.
    const bool was_only_late = error.code() == Code::kTimeout &&
                               daemon.presence(Deadline(kSecondLook)) != mps::Presence::kHung;
    const bool lacks_program = !mps::find_control_program() && daemon.instance();
    if (error.code() != Code::kUnavailable && error.code() != Code::kSystem && !was_only_late &&
        !lacks_program) {
      throw;
    }
    unasked = error.cause();
  }
  return daemon.instance() ? std::optional(servers_in_sight()) : std::nullopt;
}

// A client's own variables can only lower its server's limits. The defaults for future servers do
// not matter, since a daemon is replaced with its server. False if it must be tried again.
bool ManagedDaemon::restore_settings() {
  const mps::Scope server = record.server;
  const auto soon = [] { return Deadline(kCheckTimeout); };
  bool is_done = true;
  const auto restore = [&](const auto& is_spoilt, const auto& put_back) {
    bool was_spoilt = false;
    try {
      was_spoilt = is_done && is_spoilt();
      if (was_spoilt) put_back();
    } catch (const Error& error) {
      // A driver that lacks the setting rejects the question, and always will.
      is_done = error.code() == Code::kMps;
      if (was_spoilt && is_done) give_up_on("a limit that was set in it stays: " + error.cause());
    }
  };
  restore([&] { return daemon.thread_percentage(server, soon()) != kWholeGpu; },
          [&] { daemon.set_thread_percentage(server, kWholeGpu, soon()); });
  restore([&] { return daemon.priority(soon()) != mps::Priority::kNormal; },
          [&] { daemon.set_priority(mps::Priority::kNormal, soon()); });
  for (int device = 0; device < std::ssize(gpus); ++device) {
    // MPS documents no way to take a limit off, so it is raised beyond any GPU's size.
    restore([&] { return binds(daemon.memory_limit(server, device, soon()), gpus[device]); },
            [&] { daemon.set_memory_limit(server, device, kNoMemoryLimit, soon()); });
  }
  return is_done;
}

void ManagedDaemon::check() {
  had_gpu_fault = false;
  const auto servers = ask_for_servers();
  if (!servers) return;
  const mps::LogReport logged = daemon.read_logs(logs_read);
  if (logged.crash_loop()) throw Error(Code::kMps, "the MPS server keeps crashing");
  const auto current = std::ranges::find_if(
      *servers, [&](const mps::Server& one) { return one.pid == record.server.value_or(one.pid); });
  if (current == servers->end() && !unreachable && record.server) {
    // A script may have emptied the directory, and started a daemon of its own there.
    const auto server = Process::find(*record.server);
    if (server && mps::runs_mps(*server)) return give_up_on("another daemon answers in its place");
  }
  if (current == servers->end()) throw Error(Code::kMps, "the MPS server has died");
  using State = mps::Server::State;
  if (current->state == State::kFault || (current->state == State::kUnknown && logged.gpu_fault)) {
    throw Error(Code::kMps, "the MPS server is in its FAULT state");
  }
  record.server = current->pid;
  if (logged.told_to_leave) give_up_on(kToldToQuit);
  // Our own questions are logged, so a log that has not grown cannot be relied on.
  if (logged.told_to_set || logged.end.control == logs_read.control) is_vetted = false;
  if (!is_vetted && unasked.empty()) is_vetted = restore_settings();
  logs_read = logged.end;
  logged_trouble = logged.trouble;
  had_gpu_fault = logged.gpu_fault;
  daemon.trim_logs();
}

}  // namespace gpuslice
