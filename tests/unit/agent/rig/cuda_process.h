// A job's process on its GPUs. It keeps its slice's ledger as the quota library does, and to the
// agent it looks like one in another PID namespace.
#pragma once

#include "base/fd.h"
#include "ledger/layout.h"
#include "rig/fake_gpus.h"
#include "slices/slice.h"

namespace gpuslice::rig {

inline constexpr int kMpsConnectionFailed = 805;  // a CUresult

class CudaProcess {
 public:
  static constexpr Bytes kContext = 256 * kMiB;

  // Null if the ledger is missing, damaged or closed. It then has a context on each GPU.
  static std::unique_ptr<CudaProcess> start(const Slice& slice, FakeGpus& gpus, Milliseconds delay);
  ~CudaProcess();

  // `position` is among the slice's GPUs.
  Bytes limit(std::size_t position) const;
  Bytes charged(std::size_t position) const { return static_cast<Bytes>(slot().held[position]); }

  // It is charged at once, and the driver has allocated it after `delay`.
  void allocate(std::size_t position, Bytes amount, Milliseconds delay);
  void free_all_but_contexts();
  void report_mps_failure(int error);

  Milliseconds drain_time{};  // for its memory, once it has ended

 private:
  CudaProcess(Fd file, ledger::Layout* ledger) : file_(std::move(file)), ledger_(ledger) {}
  ledger::Slot& slot() const { return ledger_->slots.front(); }

  Fd file_;
  ledger::Layout* ledger_;
  std::vector<FakeGpu*> gpus_;
  const pid_t pid_ = invent_pid();
};

}  // namespace gpuslice::rig
