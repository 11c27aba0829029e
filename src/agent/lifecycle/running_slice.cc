#include "agent/lifecycle/running_slice.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/files.h"
#include "base/log.h"
#include "base/socket.h"
#include "mps/members.h"
#include "protocol/json.h"

namespace gpuslice {
namespace {

static_assert(ledger::kMaxGpus == kMaxGpusInSlice && ledger::kWholeCompute == kWholeGpu &&
              ledger::kMaxProcesses == kMaxProcessesInSlice);

template <std::size_t kSize>
void copy_text(const std::string& text, ledger::Text<kSize>& field) {
  if (text.size() >= kSize) {
    throw Error(Code::kInvalid, fmt::format("{} is longer than {} bytes", text, kSize - 1),
                fmt::format("set {} to a shorter path", StateDirectory::kVariable));
  }
  text.copy(field.data(), kSize - 1);
}

// The directory stays the agent's, so its user can change what is in these files but not swap them.
void hand_over(const std::string& path, const Slice& slice) {
  const bool done = slice.any_user()
                        ? chmod(path.c_str(), 0666) == 0
                        : slice.uid == geteuid() || lchown(path.c_str(), slice.uid, slice.gid) == 0;
  if (!done) throw_errno("hand over", path);
}

}  // namespace

RunningSlice::RunningSlice(Slice slice, Origin origin, const StateDirectory& state, EventLoop& loop,
                           EventLoop::Callback on_exit)
    : occupancy(slice.grants.size()),
      slice_(std::move(slice)),
      state_(state),
      loop_(loop),
      on_exit_(std::move(on_exit)),
      believable_(occupancy.size()) {
  if (origin == Origin::kAdopted) {
    open_files();
  } else {
    try {
      create_files();
    } catch (...) {
      remove_files();
      throw;
    }
  }
  if (slice_.leader) watch_exit(*slice_.leader);
}

void RunningSlice::create_files() {
  make_directory(slice_.directory, 0755);
  const std::string path = slice_.directory + "/" + ledger::kLedgerFile;
  ledger_ = open_file(path, O_RDWR | O_CREAT | O_EXCL);
  if (const int error = ledger::create(ledger_.get(), terms())) throw_errno("write", path, error);
  hand_over(path, slice_);
  serve_pids();
  save();  // Last: the next agent removes a directory that has no record.
}

void RunningSlice::open_files() {
  make_directory(slice_.directory, 0755);
  const std::string path = slice_.directory + "/" + ledger::kLedgerFile;
  ledger_ = open_file(path, O_RDWR | O_CREAT | O_NOFOLLOW);
  // The last agent may have died between changing the record and the ledger.
  if (const int error = ledger::update(ledger_.get(), terms())) {
    log("{}: cannot restate its limits in {}: {}", slice_.name, path, describe_errno(error));
  }
  serve_pids();
  read_ledger();
  mps_failures_seen = usage_.mps_failures;
}

void RunningSlice::serve_pids() {
  const std::string path = slice_.directory + "/" + ledger::kPidSocket;
  pid_listener_ = listen_at(path, 0600);
  hand_over(path, slice_);
  pid_requests_ = loop_.when_readable(pid_listener_.get(), [this] {
    const Fd asker = accept_from(pid_listener_.get());
    if (!asker) return;
    const auto peer = in_host_pid_namespace() ? peer_of(asker.get()) : std::nullopt;
    const ledger::PidReply reply{ledger::kPidReplyVersion, peer ? peer->pid : 0};
    send(asker.get(), &reply, sizeof reply, MSG_NOSIGNAL);
  });
}

std::string RunningSlice::record_path() const {
  return fmt::format("{}/{}.json", state_.slice_records(), slice_.id);
}

void RunningSlice::save() const {
  replace_file(record_path(), protocol::encode(protocol::SliceRecord{boot_id(), slice_}));
}

ledger::Terms RunningSlice::terms() const {
  ledger::Terms terms{
      .mode = slice_.mode == Mode::kOverlap ? ledger::Mode::kOverlap : ledger::Mode::kIsolated,
      .burst = slice_.burst,
      .processes = static_cast<std::uint32_t>(slice_.processes),
      .launch_percentage = static_cast<std::uint32_t>(slice_.launch_percentage),
      .whole = slice_.is_unshared()};
  copy_text(slice_.name, terms.name);
  copy_text(slice_.mps_pipe_directory, terms.mps_pipe_directory);
  copy_text(state_.turns(), terms.turns_directory);
  for (const Grant& grant : slice_.grants) {
    ledger::GpuTerms& gpu = terms.gpus.at(terms.gpu_count++);
    copy_text(grant.gpu.text, gpu.uuid);
    gpu.memory_limit = slice_.enforced() ? grant.memory : ledger::kUncapped;
    gpu.compute = slice_.enforced() ? grant.compute : 0;
  }
  return terms;
}

void RunningSlice::amend(const std::function<void(Slice&)>& change) {
  Slice before = slice_;
  change(slice_);
  try {
    save();
  } catch (...) {
    slice_ = std::move(before);
    throw;
  }
  // It fails only on a damaged ledger, under which the job can allocate nothing anyway.
  if (ledger::update(ledger_.get(), terms()) != 0) usage_.intact = false;
}

void RunningSlice::note_incident(const std::string& incident) {
  slice_.incident = incident;
  try {
    save();
  } catch (const Error& error) {
    log("{}: {}", slice_.name, error.what());  // A full disk must not hold up recovery.
  }
}

void RunningSlice::watch_exit(const Process& process) {
  exit_watch_.reset();
  Fd handle = process.watch();
  if (!handle) return;  // Then it is for the agent's regular round to notice.
  const int fd = handle.get();
  exit_watch_.emplace(std::move(handle), loop_.when_readable(fd, [this] {
    exit_watch_.reset();
    on_exit_();
  }));
}

void RunningSlice::read_ledger() {
  static std::array<ledger::ProcessUsage, ledger::kMaxProcesses> processes;
  if (slice_.leader && !leader_ended_ && !exit_watch_) leader_ended_ = !slice_.leader->alive();
  usage_ = ledger::read(ledger_.get(), processes);
  attached_.assign(processes.begin(), processes.begin() + usage_.process_count);
  for (std::size_t i = 0; i < occupancy.size(); ++i) {
    believable_[i] =
        slice_.enforced() ? std::max(believable_[i], slice_.grants[i].memory) : INT64_MAX;
    occupancy[i].used = usage_.intact ? static_cast<Bytes>(usage_.gpus[i].memory) : 0;
    occupancy[i].peak = std::max(occupancy[i].peak, static_cast<Bytes>(usage_.gpus[i].peak_memory));
  }
  measure_compute();
}

// Over windows of about a second. Only a job that is paced to a share is measured all the time; for
// any other, a counter that stands still may mean that it has the GPU to itself.
void RunningSlice::measure_compute() {
  const std::chrono::nanoseconds window = Clock::now() - measured_at_;
  if (window < 900ms) return;
  measured_at_ += window;
  const bool has_earlier = !busy_ns_then_.empty();
  busy_ns_then_.resize(occupancy.size());
  for (std::size_t i = 0; i < occupancy.size(); ++i) {
    const std::uint64_t now = usage_.gpus[i].busy_ns;
    const std::uint64_t then = std::exchange(busy_ns_then_[i], now);
    const Compute limit = slice_.enforced() ? slice_.grants[i].compute : 0;
    const bool is_paced = slice_.mode == Mode::kIsolated && limit > 0 && limit < kWholeGpu;
    occupancy[i].compute_used.reset();
    if (!has_earlier || now < then || (now == then && !is_paced)) continue;
    const double busy = static_cast<double>(now - then) / static_cast<double>(window.count());
    occupancy[i].compute_used = static_cast<Compute>(std::min(busy, 1.0) * kWholeGpu);
  }
}

std::optional<std::size_t> RunningSlice::position_of(const GpuUuid& gpu) const {
  for (std::size_t i = 0; i < slice_.grants.size(); ++i) {
    if (slice_.grants[i].gpu == gpu) return i;
  }
  return std::nullopt;
}

Compute RunningSlice::compute_held() const {
  const auto started_earlier = [&](const ledger::ProcessUsage& process) {
    return std::count(slice_.earlier_processes.begin(), slice_.earlier_processes.end(),
                      process.pid) > 0;
  };
  const bool lingers = std::any_of(attached_.begin(), attached_.end(), started_earlier);
  return std::max(slice_.grants.front().compute, lingers ? slice_.earlier_compute : 0);
}

void RunningSlice::claim_own_mps_servers() {
  own_mps_servers.clear();
  if (!may_have_own_mps_) return;
  std::erase_if(escapes, [&](const Escape& escape) {
    const bool is_server = position_of(escape.gpu) && mps::runs_mps(escape.process);
    if (is_server) own_mps_servers.push_back(escape.process);
    return is_server;
  });
}

std::vector<Process> RunningSlice::known_processes() const {
  std::vector<Process> known;
  if (slice_.leader && !slice_.lease && !leader_ended_) known.push_back(*slice_.leader);
  for (const ledger::ProcessUsage& process : attached_) {
    if (const auto found = Process::find(process.pid)) known.push_back(*found);
  }
  for (const Escape& escape : escapes) known.push_back(escape.process);
  return known;
}

bool RunningSlice::try_to_close() {
  if (!has_ended()) return false;
  if (escapes.empty() && ledger::close_if_unused(ledger_.get())) return true;
  leader_ended_ = true;  // or as good as: from here on, the watch is on those that linger
  const std::vector<Process> lingering = known_processes();
  if (!lingering.empty()) watch_exit(lingering.front());
  return false;
}

void RunningSlice::remove_files() {
  unlink(record_path().c_str());
  remove_tree(slice_.directory);
}

}  // namespace gpuslice
