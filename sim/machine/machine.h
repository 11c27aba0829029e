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
constexpr int kMigSlices = 7;
// What CUDA can use: a GPU, or from kMaxGpus on a MIG instance. Most code calls either a GPU.
constexpr int kMaxDevices = kMaxGpus + 8 * kMigSlices;
constexpr bool is_instance(int device) { return device >= kMaxGpus; }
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

// The inodes of a process's cgroup and of those above it, short of the root, and then zeros.
using CgroupPath = std::array<uint64_t, 12>;
CgroupPath cgroups_of(const std::string& process);  // Its name in /proc.

struct Account {
  struct Use {
    std::atomic<uint32_t> contexts;
    std::atomic<uint64_t> managed;  // The part of its balance that is managed memory.
    std::atomic<uint64_t> on_host;  // What a checkpoint has taken off its balance.
    std::atomic<uint64_t> launches;
    std::atomic<Nanos> gpu_time;  // Submitted. Schedule::served knows how much has run.
    std::atomic<Nanos> awake_at;  // 0 unless it has the GPU open.
    std::atomic<uint64_t>
        before_cap;  // What it held when its cgroup's cap came, if that is ignored.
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
  CgroupPath cgroups;  // As it was at cuInit. Empty with a driver that has no caps.
  std::array<Use, kMaxDevices> gpus;

  bool is(Role wanted) const { return life == Life::kAlive && role == wanted; }
  bool is_on(int gpu) const {
    return life == Life::kAlive && gpus[gpu].contexts > 0 && !is_off_its_gpus;
  }
};

// A compute instance, and the GPU instance that it is in.
struct Instance {
  uint64_t memory;  // The GPU instance's.
  int index;        // Among its GPU's, as NVML counts.
  int gpu_instance, compute_instance;
  int gpu_slices, slices;

  bool operator==(const Instance&) const = default;
};

enum class MigMode : uint8_t { kUnsupported, kOff, kOn };

struct MigLayout {
  MigMode mode;
  std::vector<Instance> instances;
};
// The value of the knob `mig`. Throws, with a message for the user.
MigLayout parse_mig_layout(std::string_view text, uint64_t gpu_memory);

struct Cap {
  std::atomic<uint64_t> cgroup;  // 0 if this is free.
  std::atomic<uint64_t> soft, hard;
};

struct Figures {
  uint64_t total, free;
};

struct Gpu {
  uint64_t memory;
  std::atomic<uint64_t> serial;  // Of an instance, which exists unless this is 0.
  int board;
  Instance instance;
  std::array<Cap, 64> caps;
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
  std::array<uint64_t, kMaxDevices> launches;
  std::array<Nanos, kMaxDevices> gpu_time;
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

  // An instance has its GPU's knobs.
  int64_t get(Knob knob, int gpu = 0) const {
    return knobs[static_cast<size_t>(knob)][board_of(gpu)].load(std::memory_order_relaxed);
  }
  std::string_view choice(Knob knob, int gpu = 0) const {
    return kKnobs[static_cast<size_t>(knob)].choice(get(knob, gpu));
  }
  void set(Knob knob, int gpu, int64_t value) { knobs[static_cast<size_t>(knob)][gpu] = value; }
  // Uses up one of a knob's count of failures, if any is left.
  bool take_failure(Knob knob);

  std::array<uint8_t, 16> uuid_bytes(int gpu) const;
  std::string uuid(int gpu) const;
  std::string name(int device) const;
  unsigned pci_bus(int gpu) const { return 0x17 + 8 * board_of(gpu); }
  std::string pci_bus_id(int gpu, int domain_digits) const;
  int minor(int gpu) const { return ordered(Knob::minor_order)[board_of(gpu)]; }
  // CUDA's order before CUDA_VISIBLE_DEVICES, given this process's CUDA_DEVICE_ORDER.
  std::vector<int> cuda_order() const;

  // Every GPU, and then every instance.
  std::vector<int> devices() const;
  bool exists(int device) const {
    return is_instance(device) ? gpus[device].serial != 0 : device < gpu_count;
  }
  int board_of(int device) const { return is_instance(device) ? gpus[device].board : device; }
  MigMode mig_mode(int gpu) const { return static_cast<MigMode>(get(Knob::mig, gpu)); }
  const Instance& instance(int device) const { return gpus[device].instance; }
  std::vector<int> instances_of(int gpu) const;
  // The instances that draw on the memory of an instance or of a GPU.
  std::vector<int> sharers_of(int device) const;
  // A device's part of what its GPU has.
  int part_of(int device, int64_t whole) const;
  int sm_count(int device) const { return part_of(device, get(Knob::sm_count, device)); }
  // Throws if the layout would destroy what is in use. Instances that it leaves alike are kept.
  void check_partition(int gpu, const MigLayout& layout);
  void partition(int gpu, const MigLayout& layout);

  bool has_cgroup_caps() const { return get(Knob::driver_version) >= 13040; }
  void forget_removed_cgroups(int gpu);
  Cap* cap_of(int gpu, uint64_t cgroup);
  uint64_t used_under(int gpu, const Cap& cap);
  bool is_over_a_cap(int gpu, AccountId id);
  Figures as_shown_in(uint64_t cgroup, int gpu, Figures figures);

  Account& account(AccountId id) { return accounts[id % kMaxAccounts]; }
  std::span<Account> used_accounts() { return {accounts.data(), account_count}; }
  bool alive(AccountId id) { return account(id).id == id && account(id).life == Life::kAlive; }

  uint64_t usable(int gpu) const;
  uint64_t held(int gpu) const;
  uint64_t free(int gpu) const;
  uint64_t reported_free(int gpu) const;  // Less than can be had, where freed memory stays counted.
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

  static constexpr uint64_t kVersion = 2;
  uint64_t version;
  uid_t maker;
  uint64_t pid_namespace;  // The launcher's, which plays the host's.
  int gpu_count;
  std::atomic<uint64_t> instances_made;
  std::array<std::array<std::atomic<int64_t>, kMaxGpus>, std::size(kKnobs)> knobs;
  std::array<std::atomic<uint64_t>, 256> arrivals;  // Of meeting kernels, by channel.
  std::atomic<uint32_t> account_count;              // Those past it are free.
  std::array<Account, kMaxAccounts> accounts;
  std::atomic<uint64_t> departed_count;
  std::array<Departed, 1024> departed;
  std::array<Gpu, kMaxDevices> gpus;

 private:
  uint64_t capacity(int gpu) const;  // The most that can be held.
  std::vector<int> ordered(Knob order) const;
  bool is_in_use(int device);
  std::vector<Cap*> caps_on(int gpu, const CgroupPath& path);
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
