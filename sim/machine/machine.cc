#include "machine/machine.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <cstdlib>

namespace sim {
namespace {

// The file that this code is in: one of the libraries, or a program.
std::string own_path() {
  Dl_info info{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_path), &info, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  if (object != nullptr && *object->l_name != '\0') return object->l_name;
  char path[PATH_MAX];
  return realpath("/proc/self/exe", path) != nullptr ? path : "";
}

Machine* map_machine() {
  const Fd file(open((Machine::directory() + kStateFile).c_str(), O_RDWR | O_CLOEXEC));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0 || status.st_size != sizeof(Machine)) return nullptr;
  void* memory = mmap(nullptr, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, sizeof(Machine), MADV_RANDOM);  // Reading ahead would fill in a sparse file.
  auto* machine = static_cast<Machine*>(memory);
  return machine->version == Machine::kVersion ? machine : nullptr;
}

}  // namespace

Machine* Machine::find() {
  static Machine* const machine = map_machine();
  return machine;
}

std::string Machine::directory() {
  static const std::string* const directory = [] {  // Needed even while the process exits.
    const std::string path = own_path();
    const std::string link = path.substr(0, path.rfind('/')) + kDirectoryLink;
    char target[PATH_MAX];
    return new std::string(
        variable(kDirectoryVariable, realpath(link.c_str(), target) != nullptr ? target : link));
  }();
  return *directory;
}

std::optional<Membership> Machine::join(Role role) {
  Membership member{connect_to(directory() + kKernelSocket)};
  if (!send_value(member.connection, role) || !receive_value(member.connection, member.id)) {
    return std::nullopt;
  }
  return member;
}

bool Machine::take_failure(Knob knob) {
  std::atomic<int64_t>& count = knobs[static_cast<size_t>(knob)][0];
  int64_t left = count;
  while (left > 0 && !count.compare_exchange_weak(left, left - 1)) {
  }
  return left > 0;
}

uint64_t Machine::usable(int gpu) const {
  return gpus[gpu].memory - std::min<uint64_t>(gpus[gpu].memory, get(Knob::reserved_memory, gpu));
}

uint64_t Machine::held(int gpu) const {
  uint64_t sum = 0;
  const auto add = [&](int device) {
    for (const auto& bytes : std::span(gpus[device].held).first(account_count)) sum += bytes;
  };
  if (mig_mode(gpu) == MigMode::kOn) {
    std::ranges::for_each(sharers_of(gpu), add);
  } else {
    add(gpu);
  }
  return sum;
}

uint64_t Machine::capacity(int gpu) const {
  return usable(gpu) - std::min<uint64_t>(usable(gpu), get(Knob::unlisted_memory, gpu));
}

uint64_t Machine::free(int gpu) const {
  const uint64_t taken = held(gpu);
  return taken == 0 ? usable(gpu) : capacity(gpu) - std::min(capacity(gpu), taken);
}

// Linux manages such memory, and keeps pages until it needs them. An integrated GPU's figure is
// reported to be the host's MemFree, which the files that its jobs have read use up.
uint64_t Machine::reported_free(int gpu) const {
  if (get(Knob::unified, gpu) == 0) return free(gpu);
  const uint64_t counted =
      std::min<uint64_t>(gpus[gpu].memory_peak, held(gpu) + get(Knob::stale_memory, gpu));
  return std::min(free(gpu), usable(gpu) - counted);
}

uint64_t Machine::held_by(int gpu, AccountId id) {
  uint64_t sum = balance(gpu, id);
  for (const Account& other : used_accounts()) {
    if (other.is(Role::kExport) && other.parent == id) sum += balance(gpu, other.id);
  }
  return sum;
}

bool Machine::charge(int gpu, AccountId id, uint64_t bytes) {
  if (bytes > capacity(gpu)) return false;
  // Claim, then look. Racers for the last bytes may each see the other's claim; both withdraw, find
  // that there is room after all, and try again.
  do {
    balance(gpu, id) += bytes;
    if (const uint64_t total = held(gpu); total <= capacity(gpu)) {
      uint64_t peak = gpus[gpu].memory_peak;
      while (peak < total && !gpus[gpu].memory_peak.compare_exchange_weak(peak, total)) {
      }
      return true;
    }
    balance(gpu, id) -= bytes;
  } while (bytes <= free(gpu));
  return false;
}

Nanos Machine::wake(int gpu, AccountId id) {
  Nanos awake_at = now() + get(Knob::wake_time, gpu);
  for (const Account& other : used_accounts()) {
    const Nanos theirs = other.gpus[gpu].awake_at;
    if (other.life == Life::kAlive && theirs != 0) awake_at = std::min(awake_at, theirs);
  }
  return account(id).gpus[gpu].awake_at = awake_at;
}

Machine::Admission Machine::open_context(int gpu, AccountId id) {
  const AccountId server = account(id).parent;
  ++account(id).gpus[gpu].contexts;
  int64_t siblings = 0;
  bool shared = false;
  for (const Account& other : used_accounts()) {
    const uint32_t contexts = other.is_on(gpu) ? other.gpus[gpu].contexts.load() : 0;
    if (other.parent == server) siblings += contexts;
    shared |= contexts > 0 && other.id != id && other.parent == 0;
  }
  const int64_t mode = get(Knob::compute_mode, gpu);
  Admission verdict = Admission::kAdmitted;
  if (mode == kProhibited || (mode == kExclusiveProcess && server == 0 && shared)) {
    verdict = Admission::kUnavailable;
  } else if (server != 0 && siblings > part_of(gpu, get(Knob::mps_max_clients, gpu))) {
    verdict = Admission::kTooManyClients;
  }
  if (verdict != Admission::kAdmitted) --account(id).gpus[gpu].contexts;
  return verdict;
}

bool Machine::cancel_work(AccountId id) {
  bool any = false;
  for (const int gpu : devices()) {
    if (const auto served = Schedule(gpus[gpu].history).cancel(id)) {
      account(id).gpus[gpu].gpu_time = *served;
      any = true;
    }
  }
  return any;
}

void Machine::fault_server(AccountId server, int gpu) {
  account(server).server_state = ServerState::kFault;
  for (Account& client : used_accounts()) {
    if (client.is(Role::kProgram) && client.parent == server && client.gpus[gpu].contexts > 0) {
      client.error = kGpuFaultError;
      cancel_work(client.id);
    }
  }
}

void Machine::raise_xid(int gpu, uint64_t xid) {
  Gpu& device = gpus[gpu];
  device.xids[device.xid_count % device.xids.size()] = xid;
  ++device.xid_count;
}

}  // namespace sim
