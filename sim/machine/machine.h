// A simulated machine: one file that all its processes map, and one socket to the launcher, which
// plays the kernel module.
//
// Nothing here is locked, so a process can be killed or stopped anywhere. Each process writes its
// own account, and a GPU's use is the sum of the accounts. An account lasts as long as the
// connection that opened it, as the real driver's resources last as long as /dev/nvidiactl is open.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "machine/knobs.h"
#include "machine/schedule.h"
#include "machine/system.h"

namespace sim {

constexpr int kMaxGpus = 16;
constexpr uint32_t kMaxAccounts = 4096;
constexpr uint64_t kMiB = 1 << 20;

constexpr char kDirectoryVariable[] = "GPUSLICE_SIM_DIR";
// In the machine's directory:
constexpr char kStateFile[] = "/machine";
constexpr char kKernelSocket[] = "/kernel";
// Beside a library or program, for a process that has lost the variable: a link to that directory.
constexpr char kDirectoryLink[] = "/gpuslice-sim.link";

enum class Role : uint8_t {
  kNone,  // Opens no account.
  kProgram,
  kMpsServer,
  kExport,   // Memory that lives for as long as any process has a descriptor for it.
  kMonitor,  // Has the GPUs open through NVML.
};
enum class Life : uint8_t { kFree, kAlive, kDead };  // The dead still hold their memory.
enum class ServerState : uint8_t { kInitializing, kActive, kFault, kWedged };
enum class CheckpointState : uint32_t { kRunning, kLocked, kCheckpointed, kFailed };
enum ComputeMode : uint8_t { kDefaultMode = 0, kProhibited = 2, kExclusiveProcess = 3 };

// The errors that one process can inflict on another, as CUresults.
constexpr int kGpuFaultError = 700;
constexpr int kServerDiedError = 806;
constexpr int kTerminatedError = 810;

struct Account {
  struct Use {
    std::atomic<uint32_t> contexts;
    std::atomic<uint64_t> managed;  // The part of its balance that is managed memory.
    std::atomic<uint64_t> on_host;  // What a checkpoint has taken off its balance.
    std::atomic<uint64_t> launches;
    std::atomic<Nanos> gpu_time;  // Submitted. Schedule::served knows how much has run.
    std::atomic<Nanos> awake_at;  // 0 unless it has the GPU open.
  };

  struct InnerPid {
    uint64_t pid_namespace;  // Its inode, or 0.
    pid_t pid;
  };

  std::atomic<AccountId> id;
  std::atomic<Life> life;
  Role role;
  pid_t pid;                           // As the launcher sees it.
  std::array<InnerPid, 4> inner_pids;  // In the namespaces below the launcher's, innermost first.
  std::atomic<AccountId> parent;  // A client's MPS server, or an export's maker while it holds it.
  std::atomic<int> error;         // What every call in a context now returns.
  std::atomic<bool> hung;         // Its work never completes.
  std::atomic<ServerState> server_state;
  std::atomic<uint64_t> export_inode;
  std::atomic<CheckpointState> checkpoint;  // A futex.
  std::atomic<uint32_t> calls, backlogs;    // In progress; streams whose work has no place yet.
  std::atomic<bool> has_exported, has_imported, is_off_its_gpus;
  std::array<Use, kMaxGpus> gpus;

  bool is(Role wanted) const { return life == Life::kAlive && role == wanted; }
  bool is_on(int gpu) const {
    return life == Life::kAlive && gpus[gpu].contexts > 0 && !is_off_its_gpus;
  }
};

struct Gpu {
  uint64_t memory;
  std::atomic<uint64_t> memory_peak;
  std::array<std::atomic<uint64_t>, kMaxAccounts> held;  // Side by side, since they are summed.
  std::atomic<uint64_t> process_lists;                   // How many NVML has been asked for.
  std::atomic<uint64_t> xid_count;
  std::array<std::atomic<uint64_t>, 64> xids;
  History history;
};

// A process that had run kernels, kept for the oracle after its account is reused.
struct Departed {
  pid_t pid;
  std::array<uint64_t, kMaxGpus> launches;
  std::array<Nanos, kMaxGpus> gpu_time;
};

// An open account, which dies with the last copy of the connection.
struct Membership {
  Fd connection;
  AccountId id = 0;
};

// GPUs are numbered as NVML numbers them, in PCI order.
struct Machine {
  // The calling process's machine, or null if it is in none. Stays mapped.
  static Machine* find();
  static std::string directory();
  static std::optional<Membership> join(Role role);
  // Returns once the machine has noticed every death so far.
  static bool settle() { return join(Role::kNone).has_value(); }

  int64_t get(Knob knob, int gpu = 0) const {
    return knobs[static_cast<size_t>(knob)][gpu].load(std::memory_order_relaxed);
  }
  std::string_view choice(Knob knob, int gpu = 0) const {
    return kKnobs[static_cast<size_t>(knob)].choice(get(knob, gpu));
  }
  void set(Knob knob, int gpu, int64_t value) { knobs[static_cast<size_t>(knob)][gpu] = value; }
  // Uses up one of a knob's count of failures, if any is left.
  bool take_failure(Knob knob);

  std::array<uint8_t, 16> uuid_bytes(int gpu) const;
  std::string uuid(int gpu) const;
  static unsigned pci_bus(int gpu) { return 0x17 + 8 * gpu; }
  static std::string pci_bus_id(int gpu, int domain_digits);
  int minor(int gpu) const { return ordered(Knob::minor_order)[gpu]; }
  // CUDA's order before CUDA_VISIBLE_DEVICES, given this process's CUDA_DEVICE_ORDER.
  std::vector<int> cuda_order() const;

  Account& account(AccountId id) { return accounts[id % kMaxAccounts]; }
  std::span<Account> used_accounts() { return {accounts.data(), account_count}; }
  bool alive(AccountId id) { return account(id).id == id && account(id).life == Life::kAlive; }

  uint64_t usable(int gpu) const;
  uint64_t held(int gpu) const;
  uint64_t free(int gpu) const;
  std::atomic<uint64_t>& balance(int gpu, AccountId id) {
    return gpus[gpu].held[id % kMaxAccounts];
  }
  // With the exports that it still holds.
  uint64_t held_by(int gpu, AccountId id);
  // False, with nothing taken, if the GPU has no room.
  bool charge(int gpu, AccountId id, uint64_t bytes);

  // Opens the GPU for an account, and returns when the GPU is, or was, awake. With no persistence
  // daemon, a GPU sleeps whenever nobody has it open.
  Nanos wake(int gpu, AccountId id);

  enum class Admission : uint8_t { kAdmitted, kUnavailable, kTooManyClients };
  // Counts a context, if the compute mode and MPS allow another.
  Admission open_context(int gpu, AccountId id);

  // Drops an account's unfinished work, and says whether there was any.
  bool cancel_work(AccountId id);
  // Puts a server in FAULT and fails its clients on that GPU.
  void fault_server(AccountId server, int gpu);
  void raise_xid(int gpu, uint64_t xid);

  static constexpr uint64_t kVersion = 1;
  uint64_t version;
  uid_t maker;
  uint64_t pid_namespace;  // The launcher's, which plays the host's.
  int gpu_count;
  std::array<std::array<std::atomic<int64_t>, kMaxGpus>, std::size(kKnobs)> knobs;
  std::array<std::atomic<uint64_t>, 256> arrivals;  // Of meeting kernels, by channel.
  std::atomic<uint32_t> account_count;              // Those past it are free.
  std::array<Account, kMaxAccounts> accounts;
  std::atomic<uint64_t> departed_count;
  std::array<Departed, 1024> departed;
  std::array<Gpu, kMaxGpus> gpus;

 private:
  uint64_t capacity(int gpu) const;  // The most that can be held.
  std::vector<int> ordered(Knob order) const;
};

constexpr char kGpuName[] = "Simulated GPU";

// What CUDA_VISIBLE_DEVICES leaves of `gpus`.
struct Visible {
  std::vector<int> gpus;
  bool cut_short = false;  // An entry named no GPU, which hides those after it too.
  bool repeated = false;
};
Visible apply_visible_devices(const Machine& machine, const std::vector<int>& gpus);
// The one of `gpus` that an ordinal or a unique prefix of a UUID names.
std::optional<int> find_gpu(const Machine& machine, const std::vector<int>& gpus,
                            std::string_view name);

}  // namespace sim
