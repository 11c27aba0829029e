// A job's process on its GPUs. It keeps its slice's ledger as the quota library does, and to the
// agent it looks like one in another PID namespace.
#pragma once

#include "base/fd.h"
#include "ledger/layout.h"
#include "rig/fake_gpus.h"
#include "rig/virtual_loop.h"
#include "slices/slice.h"

namespace gpuslice::rig {

inline constexpr int kMpsConnectionFailed = 805;  // a CUresult

class CudaProcess {
 public:
  static constexpr Bytes kContext = 256 * kMiB;

  // Null if the ledger is missing, damaged or closed. It has a context on each GPU once the job
  // may run.
  static std::unique_ptr<CudaProcess> start(const Slice& slice, FakeGpus& gpus, VirtualLoop& loop,
                                            Milliseconds delay);
  ~CudaProcess();

  // `position` is among the slice's GPUs.
  Bytes limit(std::size_t position) const;
  Bytes charged(std::size_t position) const { return static_cast<Bytes>(slot().held[position]); }

  // It is charged at once, and the driver has allocated it after `delay`.
  void allocate(std::size_t position, Bytes amount, Milliseconds delay);
  void free_all_but_contexts();
  void report_mps_failure(int error);

  // Suspending, as the library's gate and mover do it.
  bool call();  // one that is work; false if it has to wait
  void keep_up();
  ledger::Stance stance() const { return stance_; }
  bool is_running() const { return stance_ == ledger::Stance::kRunning; }
  bool is_away() const { return stance_ == ledger::Stance::kAway; }
  bool has_room() const { return order().goal() != ledger::Goal::kLeave; }  // by the agent's word
  bool has_lost_its_ledger() const;
  void hinder(ledger::Hindrance hindrance) { slot().presence.hindrance = hindrance; }

  Milliseconds drain_time{};  // for its memory, once it has ended or left
  Milliseconds move_time = 100ms;
  int checkpoint_error = 0;  // for the next
  bool is_stopped = false;   // as by SIGSTOP
  bool is_busy = false;      // It makes calls all the time.
  int trips = 0;

 private:
  CudaProcess(Fd file, ledger::Layout* ledger, const Slice& slice, VirtualLoop& loop)
      : file_(std::move(file)),
        ledger_(ledger),
        directory_(slice.directory),
        is_suspendable_(slice.suspendable),
        loop_(loop) {}
  ledger::Order order() const { return {ledger_->head.order}; }
  void make_contexts(Milliseconds delay);
  void begin_move(ledger::Stance stance);
  void end_move();
  void answer(int error);
  void ring() const;
  ledger::Slot& slot() const { return ledger_->slots.front(); }

  Fd file_;
  ledger::Layout* ledger_;
  const std::string directory_;
  const bool is_suspendable_;
  VirtualLoop& loop_;
  ledger::Stance stance_ = ledger::Stance::kRunning;
  ledger::Order heard_;
  std::optional<Moment> move_ends_at_;
  Moment worked_at_ = loop_.now();
  std::vector<FakeGpu*> gpus_;
  const pid_t pid_ = invent_pid();
};

}  // namespace gpuslice::rig
