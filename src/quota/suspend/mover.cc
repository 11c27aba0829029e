#include "quota/suspend/mover.h"

#include <sys/prctl.h>
#include <unistd.h>

#include "ledger/pulse.h"
#include "quota/log.h"
#include "quota/pace/driver.h"
#include "quota/pace/page_file.h"
#include "quota/source.h"
#include "quota/suspend/gate.h"
#include "quota/suspend/strays.h"

namespace gpuslice::quota::mover {
namespace {

using ledger::Answer, ledger::Goal, ledger::Hindrance, ledger::Order, ledger::Stance;
using pace::kMillisecond, pace::monotonic_now, pace::Nanos;

constexpr Nanos kTick = 100 * kMillisecond;
// An idle process is reported to lock within 16 ms. One that takes this long has work running.
constexpr Nanos kTimeToHalt = 250 * kMillisecond;
constexpr Nanos kFirstShutting = pace::kSecond;
constexpr Nanos kLongestLock = 2 * pace::kSecond;  // at one try, during which orders go unheard

std::atomic<std::uint32_t>& order_word() { return source.view().head().order; }
ledger::Presence& presence() { return source.view().slot().presence; }

void answer(Order order, Stance stance, CUresult error = CUDA_SUCCESS) {
  presence().answer = Answer{order, static_cast<std::uint16_t>(error), stance, 1};
  gate::ring_agent();
}

class Mover {
 public:
  [[noreturn]] void run() {
    prctl(PR_SET_NAME, "gpuslice-mover");
    for (;;) {
      const Order latest{order_word()};
      if (std::exchange(order_, latest) != latest) {
        const CUresult error = obey();
        gate::measure_idleness();
        answer(order_, stance_, error);
      }
      pace::sleep_on(&order_word(), order_.word, monotonic_now() + kTick);
      gate::measure_idleness();
      if (stance_ == Stance::kAway && presence().is_calling == 0 && strays_.has_one()) {
        presence().is_calling = 1;
        gate::ring_agent();
      }
    }
  }

 private:
  void take(Stance stance) { presence().answer = Answer{order_, 0, stance_ = stance}; }

  CUresult obey() {
    if (stance_ == Stance::kLost) return loss_;
    if (order_.goal() == Goal::kRun) return come_back();
    if (order_.goal() != Goal::kHalt && order_.goal() != Goal::kLeave) return CUDA_SUCCESS;
    if (stance_ == Stance::kRunning) {
      if (const CUresult error = halt()) return error;
    }
    return order_.goal() == Goal::kLeave && stance_ == Stance::kHalted ? leave() : CUDA_SUCCESS;
  }

  CUresult halt() {
    take(Stance::kHalting);
    gate::shut();
    strays_.take_stock();
    const CUresult error = empty_and_lock();
    if (error != CUDA_SUCCESS) gate::open();
    stance_ = error == CUDA_SUCCESS ? Stance::kHalted : Stance::kRunning;
    return error;
  }

  // It is for the agent to say when this has taken too long, with another order.
  CUresult empty_and_lock() {
    const Nanos began = monotonic_now();
    for (Nanos reopens_after = kFirstShutting; order_word() == order_.word;) {
      // The work that is waited for may itself be waiting for a call at the gate. Each time that
      // such calls are let through, the next wait is longer, so that long work can still end.
      if (presence().is_calling != 0 && monotonic_now() - began >= reopens_after) {
        gate::open();
        pace::sleep_on(&order_word(), order_.word, monotonic_now() + kTick);
        gate::shut();
        reopens_after = 2 * (monotonic_now() - began);
      }
      const Nanos now = monotonic_now();
      if (now - began >= kTimeToHalt) gate::note_work();
      if (!gate::is_empty()) {
        pace::sleep_on(&order_word(), order_.word, now + kMillisecond);
        continue;
      }
      // The last call to pass may have been the one that did it.
      if (presence().hindrance != Hindrance::kNone) return CUDA_ERROR_NOT_SUPPORTED;
      const Nanos timeout = std::clamp(now - began, kTimeToHalt, kLongestLock);
      CUcheckpointLockArgs arguments{.timeoutMs = static_cast<unsigned>(timeout / kMillisecond)};
      const CUresult result = REAL(cuCheckpointProcessLock)(getpid(), &arguments);
      // NVIDIA does not say which error is the timeout's, so the clock tells.
      if (result == CUDA_SUCCESS || monotonic_now() - now < timeout * 9 / 10) return result;
    }
    return CUDA_ERROR_NOT_READY;
  }

  CUresult leave() {
    take(Stance::kLeaving);
    const CUresult error = REAL(cuCheckpointProcessCheckpoint)(getpid(), nullptr);
    stance_ = error == CUDA_SUCCESS ? Stance::kAway : Stance::kHalted;
    return error;
  }

  CUresult come_back() {
    if (stance_ == Stance::kRunning) return CUDA_SUCCESS;
    const bool is_away = stance_ == Stance::kAway;
    take(Stance::kReturning);
    // If this process has been stopped since it read the order, its room may be another's by now.
    if (is_away && order_word() != order_.word) {
      stance_ = Stance::kAway;
      return CUDA_SUCCESS;
    }
    if (is_away) loss_ = REAL(cuCheckpointProcessRestore)(getpid(), nullptr);
    if (loss_ == CUDA_SUCCESS) loss_ = REAL(cuCheckpointProcessUnlock)(getpid(), nullptr);
    if (loss_ == CUDA_SUCCESS) {
      stance_ = Stance::kRunning;
      gate::open();
      return CUDA_SUCCESS;
    }
    // Neither call can be repeated, and the program's would wait in the driver for ever.
    log(Level::kError,
        "the driver could not bring this process back to its GPUs (CUDA error %u), so its CUDA "
        "calls fail from now on; start the job again",
        loss_);
    stance_ = Stance::kLost;
    gate::break_down();
    return loss_;
  }

  Order order_{UINT32_MAX};  // which the agent never gives
  Stance stance_ = Stance::kRunning;
  CUresult loss_ = CUDA_SUCCESS;
  Strays strays_;
};

bool driver_has_checkpoints() {
  int version = 0;
  return REAL(cuDriverGetVersion)(&version) == CUDA_SUCCESS &&
         version >= ledger::kFirstCudaWithCheckpoints &&
         REAL_FUNCTION(cuCheckpointProcessLock)::resolve() &&
         REAL_FUNCTION(cuCheckpointProcessCheckpoint)::resolve() &&
         REAL_FUNCTION(cuCheckpointProcessRestore)::resolve() &&
         REAL_FUNCTION(cuCheckpointProcessUnlock)::resolve();
}

constinit std::atomic<bool> has_mover = false;

}  // namespace

// The process took its slot before this reads the order, and the agent gives an order before it
// reads the slots. So either the process waits here, or the agent waits for its mover.
void await_room(const ledger::Terms& terms) {
  if (!terms.is_suspendable()) return;
  for (Order order{order_word()}; order.goal() != Goal::kRun; order = {order_word()}) {
    answer(order, Stance::kAway);
    gate::call_for_room(presence(), order_word(), order.word);
    presence().answer = Answer{};  // The agent does not wait for a process that says it is away.
  }
}

void start(const ledger::Terms& terms) {
  if (!terms.is_suspendable() || has_mover.exchange(true)) return;
  gate::report_to(presence());
  if (!driver_has_checkpoints()) gate::note(Hindrance::kOldDriver);
  Strays::find_driver();
  const auto body = [](void*) -> void* { Mover().run(); };
  if (!gate::is_wanted() || ledger::start_thread(body, nullptr) != 0) {
    gate::note(Hindrance::kUngated);
  }
}

void forked() {
  has_mover = false;
  gate::forked();
}

}  // namespace gpuslice::quota::mover
