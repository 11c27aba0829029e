#include "agent/enforce/quota.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "agent/lifecycle/running_slices.h"
#include "agent/observe/monitored_gpu.h"
#include "agent/state_files.h"
#include "base/socket.h"
#include "ledger/access.h"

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
void hand_over(const std::string& path, const Slice& slice, mode_t for_anybody = 0666) {
  const bool done = slice.any_user()
                        ? chmod(path.c_str(), for_anybody) == 0
                        : slice.uid == geteuid() || lchown(path.c_str(), slice.uid, slice.gid) == 0;
  if (!done) throw_errno("hand over", path);
}

// The place for an MPS daemon that the job may start, so that no other job finds that daemon.
std::string own_mps_directory(const Slice& slice) {
  return slice.directory + "/" + ledger::kOwnMpsDirectory;
}

void make_slice_directory(const Slice& slice) {
  if (slice.is_a_containers) {
    const std::string gate = parent_path(slice.directory);
    make_directory(parent_path(gate), 0755);
    make_directory(gate, 0700);
    // Where there are no access lists, only a rootless engine is kept out, and it says so.
    if (slice.uid != geteuid()) ledger::admit(gate.c_str(), slice.uid, ACL_EXECUTE);
  }
  make_directory(slice.directory, 0755);
}

void provide_directory(const Slice& slice) {
  make_slice_directory(slice);
  make_directory(own_mps_directory(slice), 0755);
  hand_over(own_mps_directory(slice), slice, 0777);
}

void tell_its_pid(const Fd& asker) {
  const auto peer = in_host_pid_namespace() ? peer_of(asker.get()) : std::nullopt;
  const ledger::PidReply reply{ledger::kPidReplyVersion, peer ? peer->pid : 0};
  send(asker.get(), &reply, sizeof reply, MSG_NOSIGNAL);
}

}  // namespace

QuotaEnforcer::QuotaEnforcer(Node node) : node_(std::move(node)) {}

// A container is given its GPUs' pages before it has a slice.
void QuotaEnforcer::catch_up() {
  if (generation_with_pages_ == node_.gpus.generation()) return;
  for (const MonitoredGpu& gpu : node_.gpus) provide_turn_page(gpu.device().uuid);
  generation_with_pages_ = node_.gpus.generation();
}

void QuotaEnforcer::restore() {
  for (const MonitoredGpu& gpu : node_.gpus) provide_turn_page(gpu.device().uuid);
  for (RunningSlice& running : node_.slices) {
    provide_ledger(running);
    provide_pid_socket(running.slice());
    if (!identity_of(own_mps_directory(running.slice()))) provide_directory(running.slice());
  }
}

void QuotaEnforcer::complete(Slice& slice) const {
  slice.shares_memory = std::ranges::any_of(slice.grants, [&](const Grant& grant) {
    const MonitoredGpu* gpu = node_.gpus.find(grant.gpu);
    return gpu != nullptr && gpu->device().shares_memory();
  });
}

void QuotaEnforcer::apply(RunningSlice& running) {
  const Slice& slice = running.slice();
  const bool is_new = !running.ledger() && !running.was_adopted();
  provide_ledger(running);
  provide_pid_socket(slice);
  for (const Grant& grant : slice.grants) provide_turn_page(grant.gpu);
  if (is_new || !running.ledger()) return;
  // Under a ledger that it has damaged, a job can allocate nothing anyway.
  const int error = ledger::update(running.ledger().get(), terms_of(slice));
  if (error != 0 && running.usage().intact) throw_errno("write the limits of", slice.name, error);
}

void QuotaEnforcer::release(RunningSlice& running) { pid_sockets_.erase(running.slice().id); }

void QuotaEnforcer::provide_turn_page(const GpuUuid& gpu) const {
  const std::string path = node_.options.state.turn_page(gpu);
  const mode_t mode = 0666;  // Its directory says who gets there, and a container has a mount.
  if (struct stat status{}; stat(path.c_str(), &status) == 0 &&
                            status.st_mode == (S_IFREG | mode) &&
                            status.st_size == ledger::kTurnPageSize) {
    return;
  }
  const Fd page = open_file(path, O_WRONLY | O_CREAT | O_NOFOLLOW);
  if (ftruncate(page.get(), ledger::kTurnPageSize) != 0 || fchmod(page.get(), mode) != 0) {
    throw_errno("prepare", path);
  }
}

// A ledger that has been removed lives on in the processes that have it mapped. A second one beside
// it would give the job its cap twice, so the job's new processes go without CUDA until then.
void QuotaEnforcer::provide_ledger(RunningSlice& running) const {
  const Slice& slice = running.slice();
  const std::string path = slice.directory + "/" + ledger::kLedgerFile;
  if (const Fd& open = running.ledger()) {
    running.ledger_is_removed = identity_of(path) != identity_of(open);
    if (!running.ledger_is_removed || running.has_ended()) return;
    if (!ledger::close_if_unused(open.get())) return;
  } else if (running.was_adopted()) {
    running.ledger_is_removed = !identity_of(path);
    if (!running.ledger_is_removed) return running.use_ledger(open_file(path, O_RDWR | O_NOFOLLOW));
    if (!running.is_idle() || running.has_ended()) return;
  }
  make_slice_directory(slice);
  const std::string draft = path + ".new";
  Fd made = open_file(draft, O_RDWR | O_CREAT | O_TRUNC | O_NOFOLLOW);
  if (const int error = ledger::create(made.get(), terms_of(slice)))
    throw_errno("write", path, error);
  if (running.suspension()) {  // A process that joins must not take it for a job that has room.
    const int error = ledger::give(made.get(), ledger::Order().followed_by(ledger::Goal::kLeave));
    if (error != 0) throw_errno("write", path, error);
  }
  hand_over(draft, slice);
  if (rename(draft.c_str(), path.c_str()) != 0) throw_errno("create", path);
  running.use_ledger(std::move(made));
}

void QuotaEnforcer::provide_pid_socket(const Slice& slice) {
  const std::string path = slice.directory + "/" + ledger::kPidSocket;
  std::unique_ptr<Listener>& listener = pid_sockets_[slice.id];
  if (listener && listener->is_at(path)) return;
  provide_directory(slice);
  // A suspendable job's processes also connect to say that there is news in the ledger.
  const auto greet = [wake = slice.suspendable ? node_.wake : nullptr](const Fd& asker) {
    tell_its_pid(asker);
    if (wake) wake();
  };
  auto fresh = std::make_unique<Listener>(node_.loop, path, 0600, greet);
  hand_over(path, slice);
  listener = std::move(fresh);
}

ledger::Terms QuotaEnforcer::terms_of(const Slice& slice) const {
  ledger::Terms terms{
      .mode = slice.mode == Mode::kOverlap ? ledger::Mode::kOverlap : ledger::Mode::kIsolated,
      .burst = slice.burst,
      .processes = static_cast<std::uint32_t>(slice.processes),
      .launch_percentage = static_cast<std::uint32_t>(slice.launch_percentage),
      .whole = slice.is_unshared()};
  copy_text(slice.name, terms.name);
  copy_text(slice.mps_pipe_directory, terms.mps_pipe_directory);
  copy_text(node_.options.state.turns(), terms.turns_directory);
  for (const Grant& grant : slice.grants) {
    ledger::GpuTerms& gpu = terms.gpus.at(terms.gpu_count++);
    copy_text(grant.gpu.text, gpu.uuid);
    gpu.memory_limit = slice.enforced() ? grant.memory : ledger::kUncapped;
    gpu.compute = slice.enforced() ? grant.compute : 0;
    gpu.priority = static_cast<std::int16_t>(slice.priority);
    gpu.suspendable = slice.suspendable ? 1 : 0;
  }
  return terms;
}

}  // namespace gpuslice
