#include "rig/cuda_process.h"

#include <sys/mman.h>

#include "base/files.h"
#include "base/socket.h"
#include "ledger/locks.h"

namespace gpuslice::rig {

using ledger::Goal, ledger::Stance;

std::unique_ptr<CudaProcess> CudaProcess::start(const Slice& slice, FakeGpus& gpus,
                                                VirtualLoop& loop, Milliseconds delay) {
  Fd file(open((slice.directory + "/" + ledger::kLedgerFile).c_str(), O_RDWR | O_CLOEXEC));
  if (!file || lseek(file.get(), 0, SEEK_END) != sizeof(ledger::Layout)) return nullptr;
  // The agent is in this process too, so it would not see a POSIX lock.
  if (!ledger::set_lock(file.get(), F_OFD_SETLK, F_WRLCK, ledger::slot_bytes(0))) return nullptr;
  void* mapping =
      mmap(nullptr, sizeof(ledger::Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapping == MAP_FAILED) throw_errno("map", "a ledger");
  std::unique_ptr<CudaProcess> process(
      new CudaProcess(std::move(file), static_cast<ledger::Layout*>(mapping), slice, loop));
  if (process->ledger_->head.closed != 0) return nullptr;

  process->slot().nvml_pid = process->pid_;
  process->slot().tenancy = 1;
  std::construct_at(&process->slot().presence);
  for (const Grant& grant : slice.grants) process->gpus_.push_back(&gpus[grant.gpu]);
  if (process->order().goal() == Goal::kRun) {
    process->make_contexts(delay);
  } else {
    process->stance_ = Stance::kAway;
    process->call();
  }
  process->keep_up();
  return process;
}

void CudaProcess::make_contexts(Milliseconds delay) {
  for (std::size_t position = 0; position < gpus_.size(); ++position) {
    slot().context_mask |= 1 << position;
    allocate(position, kContext, delay);
  }
}

bool CudaProcess::call() {
  if (is_stopped) return false;
  worked_at_ = loop_.now();
  slot().presence.idle_ms = 0;
  if (!is_running() && slot().presence.is_calling.exchange(1) == 0) ring();
  return is_running();
}

void CudaProcess::keep_up() {
  if (!is_suspendable_ || is_stopped) return;
  if (is_busy) call();
  slot().presence.idle_ms = loop_.since(worked_at_).count();
  if (move_ends_at_ && loop_.has_reached(*move_ends_at_)) end_move();
  if (move_ends_at_ || heard_ == order()) return;
  heard_ = order();
  if (heard_.goal() == Goal::kRun) {
    if (is_away()) return begin_move(Stance::kReturning);
    stance_ = Stance::kRunning;
    slot().presence.is_calling = 0;
    return answer(0);
  }
  if (is_running()) stance_ = Stance::kHalted;
  if (heard_.goal() == Goal::kHalt || is_away()) return answer(0);
  checkpoint_error != 0 ? answer(std::exchange(checkpoint_error, 0)) : begin_move(Stance::kLeaving);
}

void CudaProcess::begin_move(Stance stance) {
  slot().presence.answer = ledger::Answer{.order = heard_, .stance = stance_ = stance};
  move_ends_at_ = loop_.in(move_time);
  loop_.post_in(move_time, [] {});
  if (stance != Stance::kReturning) return;
  // If the GPU lacks the memory, that breaks the promise that it is never overbooked.
  for (std::size_t position = 0; position < gpus_.size(); ++position) {
    gpus_[position]->allocate(pid_, charged(position), move_time);
  }
}

void CudaProcess::end_move() {
  move_ends_at_.reset();
  if (stance_ == Stance::kLeaving) {
    for (FakeGpu* gpu : gpus_) gpu->free_all_of(pid_, drain_time);
    stance_ = Stance::kAway;
    ++trips;
  } else {
    stance_ = Stance::kRunning;
    slot().presence.is_calling = 0;
    if (slot().context_mask == 0) make_contexts(0ms);
  }
  answer(0);
}

void CudaProcess::answer(int error) {
  slot().presence.answer = ledger::Answer{heard_, static_cast<std::uint16_t>(error), stance_, 1};
  ring();
}

void CudaProcess::ring() const { connect_to(directory_ + "/" + ledger::kPidSocket, Deadline(0ms)); }

bool CudaProcess::has_lost_its_ledger() const {
  return identity_of(directory_ + "/" + ledger::kLedgerFile) != identity_of(file_);
}

CudaProcess::~CudaProcess() {
  for (FakeGpu* gpu : gpus_) gpu->free_all_of(pid_, drain_time);
  munmap(ledger_, sizeof *ledger_);
}

Bytes CudaProcess::limit(std::size_t position) const {
  const ledger::Head& head = ledger_->head;
  return static_cast<Bytes>(head.terms[head.generation % 2].terms.gpus[position].memory_limit);
}

void CudaProcess::allocate(std::size_t position, Bytes amount, Milliseconds delay) {
  auto& peak = ledger_->head.gpus[position].peak_memory;
  peak = std::max(peak.load(), slot().held[position] += amount);
  gpus_[position]->allocate(pid_, amount, delay);
}

void CudaProcess::free_all_but_contexts() {
  for (std::size_t position = 0; position < gpus_.size(); ++position) {
    gpus_[position]->free_all_of(pid_);
    slot().held[position] = 0;
    allocate(position, kContext, 0ms);
  }
}

void CudaProcess::report_mps_failure(int error) {
  ledger_->head.last_mps_failure = error;
  ++ledger_->head.mps_failures;
}

}  // namespace gpuslice::rig
