// What the agent and a job's processes tell each other about suspending, through the ledger.
//
// The agent gives one order to the whole job, and each process answers for itself. An order says
// where to be and not what to do, so a process that has missed one, or an agent that has just
// started, needs only the latest. Zeros are a job that runs, and a process that has not answered.
#pragma once

#include <atomic>
#include <cstdint>

namespace gpuslice::ledger {

// Before r595, Arm's driver has the calls, and fails them once it has halted the process.
#ifdef __aarch64__
inline constexpr int kFirstCudaWithCheckpoints = 13020;
inline constexpr const char* kFirstDriverWithCheckpoints = "595";
#else
inline constexpr int kFirstCudaWithCheckpoints = 12080;
inline constexpr const char* kFirstDriverWithCheckpoints = "570";
#endif

enum class Goal : std::uint32_t {
  kRun,
  kHalt,   // Make no more calls, and let the work that is queued end.
  kLeave,  // Be off the GPUs. It is given only when every process has halted.
};

// Each is different from the last, so that an answer can name the one that it is to.
struct Order {
  std::uint32_t word = 0;

  constexpr Goal goal() const { return static_cast<Goal>(word % 4); }
  constexpr Order followed_by(Goal next) const {
    return {(word | 3) + 1 + static_cast<std::uint32_t>(next)};
  }
  bool operator==(const Order&) const = default;
};

enum class Stance : std::uint8_t {
  kRunning,
  kHalting,
  kHalted,
  kLeaving,
  kAway,  // or has yet to start CUDA, and waits to
  kReturning,
  kLost,  // The driver could not bring it back, and its calls fail.
};

// One word, so that it is read whole.
struct alignas(8) Answer {
  Order order;
  std::uint16_t error = 0;  // the CUresult that kept it from its goal
  Stance stance = Stance::kRunning;
  std::uint8_t is_final = 0;  // It will do no more about this order.
};

// Why a process cannot be suspended. Once it is set, it stays.
enum class Hindrance : std::uint32_t {
  kNone,
  kOldDriver,
  kManagedMemory,
  kIpc,
  kSharedHandle,
  kMulticast,
  kUngated,  // Some of its calls would not wake it, or it has no thread to take orders.
};

// A process's part. Only that process writes it.
struct Presence {
  std::atomic<Answer> answer;
  std::atomic<Hindrance> hindrance;
  std::atomic<std::uint32_t> idle_ms;     // a length, since the agent's clock may not be the job's
  std::atomic<std::uint32_t> is_calling;  // A CUDA call is waiting for the job to run.
};
static_assert(sizeof(Presence) == 24 && std::atomic<Answer>::is_always_lock_free);

}  // namespace gpuslice::ledger
