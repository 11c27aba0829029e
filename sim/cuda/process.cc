// cuInit, which attaches to MPS if it can, and settles which devices are visible.
#include "cuda/process.h"

#include <pthread.h>

#include <algorithm>

#include "cuda/cost.h"
#include "cuda/memory.h"

namespace sim::cuda {

std::atomic<Process*> the_process;

namespace {

bool forked = false;

void forget_in_child() {
  forked = true;
  if (Process* inherited = the_process.exchange(nullptr)) {
    inherited->membership.connection = Fd();
    inherited->mps_connection = Fd();
  }
}

// With no daemon to be reached, a program runs without MPS and is told nothing.
std::optional<MpsWelcome> ask_for_server(Process& self) {
  Fd connection = connect_to(mps_pipe_directory() + "/control");
  if (!connection) return std::nullopt;
  MpsWelcome welcome{};
  require(send_value(connection, MpsHello{self.id()}) && receive_value(connection, welcome),
          kMpsConnectionFailed);
  require(welcome.error == kSuccess, welcome.error);
  if (welcome.server == 0) return std::nullopt;
  self.mps_connection = std::move(connection);
  return welcome;
}

// A client's variables can only lower what its server allows.
void take_limits(Process& self, const MpsWelcome& welcome) {
  self.thread_percentage = std::min(welcome.thread_percentage, thread_percentage_variable());
  const LimitsVariable own = memory_limits_variable(self.machine, self.gpus);
  if (own.names_unseen_gpu && self.machine.choice(Knob::mps_unseen_limit) == "lifts_all") return;
  for (const int gpu : self.gpus) {
    const auto [low, high] = std::minmax(welcome.memory_limits[gpu], own.limits[gpu]);
    self.memory_limits[gpu] = low != 0 ? low : high;
  }
}

// The GPUs wake side by side. An MPS server goes on holding them open after its client has left.
void wake_gpus(Process& self) {
  Nanos ready = 0;
  for (const int gpu : self.gpus) {
    ready = std::max(ready, self.machine.wake(gpu, self.id()));
    if (const AccountId server = self.account.parent; server != 0) self.machine.wake(gpu, server);
  }
  sleep_for(std::max<Nanos>(ready - now(), 0) + (costs_are_real(self.machine) ? cost::kInit : 0));
}

Process* start() {
  Machine* machine = Machine::find();
  auto membership = Machine::join(Role::kProgram);
  if (machine == nullptr || !membership) fail(kNoDevice);
  Account& account = machine->account(membership->id);
  std::unique_ptr<Process> self(new Process{*machine, std::move(*membership), account});

  const auto welcome = ask_for_server(*self);
  const Visible visible = apply_visible_devices(
      *machine, welcome
                    ? std::vector(welcome->gpus.begin(), welcome->gpus.begin() + welcome->gpu_count)
                    : machine->cuda_order());
  require(!visible.repeated, kInvalidDevice);
  require(!visible.gpus.empty() && !(welcome && visible.cut_short), kNoDevice);
  self->gpus = visible.gpus;
  if (welcome) take_limits(*self, *welcome);
  wake_gpus(*self);
  pthread_atfork(nullptr, nullptr, forget_in_child);
  return self.release();
}

}  // namespace

void fail(Result result) { throw Failure{result}; }

int Process::gpu(int ordinal) const {
  require(ordinal >= 0 && ordinal < std::ssize(gpus), kInvalidDevice);
  return gpus[ordinal];
}

int Process::ordinal(int gpu) const {
  const auto found = std::find(gpus.begin(), gpus.end(), gpu);
  require(found != gpus.end(), kInvalidDevice);
  return static_cast<int>(found - gpus.begin());
}

std::optional<int> Process::gpu_at(const Location& location) const {
  if (location.type == Location::kDevice) return gpu(location.id);
  require(location.type >= Location::kHost && location.type <= Location::kCurrentNumaNode);
  return std::nullopt;
}

// MPS hands out multiprocessors in pairs, and rounds down.
int Process::sm_count(int gpu) const {
  const auto all = machine.sm_count(gpu);
  return std::max(
      thread_percentage < 100 ? static_cast<int>(all * thread_percentage / 200) * 2 : all, 2);
}

uint64_t Process::free_memory(int gpu) const {
  const uint64_t limit = memory_limits[gpu] != 0 ? memory_limits[gpu] : UINT64_MAX;
  return std::min(machine.free(gpu), limit - std::min<uint64_t>(limit, machine.balance(gpu, id())));
}

void Charge::resize(uint64_t bytes) {
  if (bytes <= bytes_) return shrink_to(bytes);
  Process& self = process();
  const auto take = [&] {
    if ((self.memory_limits[gpu_] != 0 && bytes - bytes_ > self.free_memory(gpu_)) ||
        !self.machine.charge(gpu_, self.id(), bytes - bytes_)) {
      return false;
    }
    if (kind_ == kManaged || !self.machine.is_over_a_cap(gpu_, self.id())) return true;
    self.machine.balance(gpu_, self.id()) -= bytes - bytes_;
    return false;
  };
  if (!take()) {
    empty_pools(gpu_);  // The driver may take back what pools keep, for an unrelated allocation.
    require(take(), kOutOfMemory);
  }
  if (kind_ == kManaged) self.account.gpus[gpu_].managed += bytes - bytes_;
  bytes_ = bytes;
}

void Charge::shrink_to(uint64_t bytes) noexcept {
  if (bytes >= bytes_) return;
  if (kind_ == kManaged) process().account.gpus[gpu_].managed -= bytes_ - bytes;
  process().machine.balance(gpu_, process().id()) -= bytes_ - bytes;
  bytes_ = bytes;
}

ENTRY(cuInit, 2000, (unsigned flags)) {
  if (flags != 0) return kInvalidValue;
  if (forked) return kNotInitialized;
  static std::mutex starting;
  const std::lock_guard lock(starting);
  try {
    if (the_process == nullptr) the_process = start();
    return kSuccess;
  } catch (const Failure& failure) {
    return failure.result;
  }
}

}  // namespace sim::cuda
