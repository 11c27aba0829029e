// The checkpoint calls. A process's state is in its account, so any process can act on any other.
// What device memory holds stays in its process throughout, and takes none of the host's memory.
#include <linux/futex.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <thread>

#include "cuda/contents.h"
#include "cuda/cost.h"

namespace sim::cuda {
namespace {

using enum CheckpointState;

constexpr int kFirstWithCheckpoints = 12080;
constexpr Nanos kCheckpointPolling = 200'000;

struct LockArguments {
  unsigned timeout_ms;
};

void require_permission(const Machine& machine, int pid) {
  const std::string_view who = machine.choice(Knob::checkpoint_permission);
  struct stat target {};
  const bool is_same_user =
      stat(("/proc/" + std::to_string(pid)).c_str(), &target) == 0 && target.st_uid == geteuid();
  require(geteuid() == 0 || who == "anybody" || (who == "same_user" && is_same_user),
          kOperatingSystem);
}

Account& account_of(Machine& machine, int pid) {
  if (pid == getpid()) {
    require(the_process != nullptr, kNotInitialized);
    return process().account;
  }
  const auto accounts = machine.used_accounts();
  const auto found = std::ranges::find_if(
      accounts, [&](const Account& one) { return one.is(Role::kProgram) && one.pid == pid; });
  require(found != accounts.end());
  require_permission(machine, pid);
  return *found;
}

// Unlike `call`, this needs no cuInit and does not wait while the process is locked.
template <typename Body>
Result act_on(int pid, Body body) {
  try {
    Machine* machine = Machine::find();
    require(machine != nullptr, kNotInitialized);
    require(machine->get(Knob::driver_version) >= kFirstWithCheckpoints, kNotSupported);
    body(*machine, account_of(*machine, pid));
    return kSuccess;
  } catch (const Failure& failure) {
    return failure.result;
  }
}

void let_calls_go_on(Account& account) {
  account.checkpoint = kRunning;
  syscall(SYS_futex, &account.checkpoint, FUTEX_WAKE, INT_MAX);
}

bool has_queued_work(Machine& machine, const Account& account) {
  for (int gpu = 0; gpu < machine.gpu_count; ++gpu) {
    Schedule schedule(machine.gpus[gpu].history);
    schedule.follow();
    if (schedule.served(account.id)) return true;
  }
  return account.backlogs > 0;
}

Nanos time_to_move(const Machine& machine, Knob least, cost::Move real, uint64_t bytes) {
  const auto mebibytes = static_cast<Nanos>(bytes / kMiB);
  return std::max(machine.get(least),
                  costs_are_real(machine) ? real.fixed + real.per_gib * mebibytes / 1024 : 0);
}

// The memory passes to an account of no process, which is closed a while later.
void release_memory(Machine& machine, Account& account) {
  const Nanos linger = machine.get(Knob::checkpoint_linger);
  std::optional<Membership> remains = linger > 0 ? Machine::join(Role::kExport) : std::nullopt;
  for (int gpu = 0; gpu < machine.gpu_count; ++gpu) {
    account.gpus[gpu].on_host = machine.balance(gpu, account.id).load();
    if (remains) machine.balance(gpu, remains->id) = account.gpus[gpu].on_host.load();
    machine.balance(gpu, account.id) = 0;
  }
  if (!remains) return;
  sigset_t all, original;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &original);
  std::thread([linger, remains = std::move(remains)] { sleep_for(linger); }).detach();
  pthread_sigmask(SIG_SETMASK, &original, nullptr);
}

bool take_memory_back(Machine& machine, const Account& account) {
  for (int gpu = 0; gpu < machine.gpu_count; ++gpu) {
    if (machine.charge(gpu, account.id, account.gpus[gpu].on_host)) continue;
    while (--gpu >= 0) machine.balance(gpu, account.id) = 0;
    return false;
  }
  return true;
}

}  // namespace

void CallInProgress::wait_while_locked() {
  for (CheckpointState state{}; (state = account_.checkpoint) != kRunning; ++account_.calls) {
    --account_.calls;
    syscall(SYS_futex, &account_.checkpoint, FUTEX_WAIT, state, nullptr);
  }
}

ENTRY(cuCheckpointProcessGetState, 12080, (int pid, CheckpointState* out)) {
  return act_on(pid, [&](Machine&, const Account& account) { at(out) = account.checkpoint; });
}

ENTRY(cuCheckpointProcessLock, 12080, (int pid, const LockArguments* arguments)) {
  return act_on(pid, [&](Machine& machine, Account& account) {
    require(account.parent == 0 || machine.get(Knob::checkpoint_under_mps) != 0, kNotSupported);
    for (const int gpu : machine.devices())
      require(!is_instance(gpu) || !account.is_on(gpu), kNotSupported);
    CheckpointState expected = kRunning;
    require(account.checkpoint.compare_exchange_strong(expected, kLocked), kIllegalState);
    const Nanos timeout = arguments != nullptr ? arguments->timeout_ms * kMillisecond : 0;
    const bool waits_for_work = machine.choice(Knob::checkpoint_lock_awaits) == "work";
    for (const Nanos began = now();
         account.calls > 0 || (waits_for_work && has_queued_work(machine, account));
         sleep_for(kCheckpointPolling)) {
      if (timeout == 0 || now() - began < timeout) continue;
      let_calls_go_on(account);
      fail(static_cast<Result>(machine.get(Knob::checkpoint_lock_timeout)));
    }
  });
}

ENTRY(cuCheckpointProcessCheckpoint, 12080, (int pid, const void* /*arguments*/)) {
  return act_on(pid, [&](Machine& machine, Account& account) {
    require(account.checkpoint == kLocked, kIllegalState);
#ifdef __aarch64__  // As r580 is reported to answer, where every other step works.
    require(machine.get(Knob::driver_version) >= 13020, kNotSupported);
#endif
    uint64_t bytes = 0;
    for (int gpu = 0; gpu < machine.gpu_count; ++gpu) {
      require(account.gpus[gpu].managed == 0, kNotSupported);
      bytes += machine.balance(gpu, account.id);
    }
    require(!account.has_exported, kNotSupported);
    require(!machine.take_failure(Knob::checkpoint_failures), kOperatingSystem);
    while (has_queued_work(machine, account)) sleep_for(kCheckpointPolling);
    sleep_for(time_to_move(machine, Knob::checkpoint_time, cost::kCheckpoint, bytes));
    account.is_off_its_gpus = true;
    release_memory(machine, account);
    account.checkpoint = kCheckpointed;
  });
}

ENTRY(cuCheckpointProcessRestore, 12080, (int pid, const void* /*arguments*/)) {
  return act_on(pid, [&](Machine& machine, Account& account) {
    require(the_process != nullptr, kNotInitialized);  // No GPU here is in persistence mode.
    require(account.checkpoint != kFailed, kOperatingSystem);
    require(account.checkpoint == kCheckpointed, kIllegalState);
    if (account.has_imported || machine.take_failure(Knob::restore_failures) ||
        !take_memory_back(machine, account)) {
      if (machine.get(Knob::restore_is_repeatable) == 0) account.checkpoint = kFailed;
      fail(account.has_imported ? kOperatingSystem : kOutOfMemory);
    }
    account.is_off_its_gpus = false;
    uint64_t bytes = 0;
    for (Account::Use& use : account.gpus) bytes += use.on_host.exchange(0);
    sleep_for(time_to_move(machine, Knob::restore_time, cost::kRestore, bytes));
    if (pid == getpid() && machine.get(Knob::restore_loses_contents) != 0) contents::forget();
    account.checkpoint = kLocked;
  });
}

ENTRY(cuCheckpointProcessUnlock, 12080, (int pid, const void* /*arguments*/)) {
  return act_on(pid, [&](Machine&, Account& account) {
    require(account.checkpoint == kLocked, kIllegalState);
    let_calls_go_on(account);
  });
}

}  // namespace sim::cuda
