#include "rig/cuda_process.h"

#include <sys/mman.h>

#include "ledger/locks.h"

namespace gpuslice::rig {

std::unique_ptr<CudaProcess> CudaProcess::start(const Slice& slice, FakeGpus& gpus,
                                                Milliseconds delay) {
  Fd file(open((slice.directory + "/" + ledger::kLedgerFile).c_str(), O_RDWR | O_CLOEXEC));
  if (!file || lseek(file.get(), 0, SEEK_END) != sizeof(ledger::Layout)) return nullptr;
  // The agent is in this process too, so it would not see a POSIX lock.
  if (!ledger::set_lock(file.get(), F_OFD_SETLK, F_WRLCK, ledger::slot_bytes(0))) return nullptr;
  void* mapping =
      mmap(nullptr, sizeof(ledger::Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapping == MAP_FAILED) throw_errno("map", "a ledger");
  std::unique_ptr<CudaProcess> process(
      new CudaProcess(std::move(file), static_cast<ledger::Layout*>(mapping)));
  if (process->ledger_->head.closed != 0) return nullptr;

  process->slot().nvml_pid = process->pid_;
  process->slot().tenancy = 1;
  for (const Grant& grant : slice.grants) {
    const std::size_t position = process->gpus_.size();
    process->gpus_.push_back(&gpus[grant.gpu]);
    process->slot().context_mask |= 1 << position;
    process->allocate(position, kContext, delay);
  }
  return process;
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
