// The processes on a GPU, and the memory that each holds.
#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <set>
#include <vector>

#include "nvml/library.h"
#include "nvml/pids.h"

namespace sim::nvml {
namespace {

constexpr Nanos kRealListTime = 4'500'000;
constexpr uint64_t kUnavailable = UINT64_MAX;

struct ProcessV1 {
  unsigned pid;
  uint64_t memory;
};
struct Process {
  unsigned pid;
  uint64_t memory;
  unsigned gpu_instance = kNoInstance, compute_instance = kNoInstance;
};
struct LongProcess {
  unsigned pid;
  uint64_t memory;
  unsigned gpu_instance = kNoInstance, compute_instance = kNoInstance;
  uint64_t protected_memory = 0;
};
struct DetailList {
  unsigned version, list, count;
  LongProcess* processes;
};
struct NamedProcess {
  unsigned pid;
  uint64_t memory;
  unsigned gpu_instance = kNoInstance, compute_instance = kNoInstance;
  uint64_t protected_memory = 0;
  char name[4096]{};
};
struct AccountingStats {
  unsigned gpu_utilization, memory_utilization;
  uint64_t peak_memory, milliseconds, start_time;
  unsigned is_running, reserved[5];
};

// Numbered as nvmlDeviceGetRunningProcessDetailList numbers them.
enum class List : uint8_t { kCompute, kGraphics, kMps };

bool belongs_in(List list, const Machine& machine, int gpu, const Account& account) {
  if (account.parent == 0) return list == List::kCompute;
  return list == List::kMps ||
         (list == List::kCompute && machine.choice(Knob::mps_nvml_clients, gpu) == "both_lists");
}

// The kernel module adds up all that has one PID, whichever list it is in.
std::map<unsigned, uint64_t> figures_by_pid(Machine& machine, int gpu, const PidView& view) {
  const std::string_view figures = machine.choice(Knob::nvml_figures, gpu);
  const bool omits_managed = machine.choice(Knob::nvml_managed, gpu) == "omitted";
  std::map<unsigned, uint64_t> sums;
  for (const Account& account : machine.used_accounts()) {
    const std::optional<unsigned> pid = view.listed(account);
    if (!pid || !account.is_on(gpu)) continue;
    const uint64_t held = machine.held_by(gpu, account.id);
    uint64_t& sum = sums[*pid];
    sum += held - (omits_managed ? std::min<uint64_t>(held, account.gpus[gpu].managed) : 0);
    if (figures == "zero" || view.loses_figures()) sum = 0;
    if (figures == "unavailable") sum = kUnavailable;
  }
  return sums;
}

template <typename Record>
std::vector<Record> gather(List list, Machine& machine, int gpu) {
  const PidView view(machine, gpu);
  const std::string_view entries = machine.choice(Knob::nvml_entries, gpu);
  const std::map<unsigned, uint64_t> figures = figures_by_pid(machine, gpu, view);
  std::vector<Record> records;
  std::set<unsigned> seen;
  for (const Account& account : machine.used_accounts()) {
    const std::optional<unsigned> pid = view.listed(account);
    if (!pid || !figures.contains(*pid) || !account.is_on(gpu)) continue;
    if (!belongs_in(list, machine, gpu, account) || entries == "none") continue;
    if (!seen.insert(*pid).second && entries == "pid") continue;
    const size_t copies = entries == "context" ? account.gpus[gpu].contexts.load() : 1;
    records.insert(records.end(), copies, {*pid, figures.at(*pid)});
  }
  return records;
}

template <typename Record>
std::vector<Record> gather_from_instances(List list, Machine& machine, int gpu) {
  const bool only_its_own =
      is_instance(gpu) && machine.choice(Knob::mig_lists, gpu) == "compute_instance";
  std::vector<Record> records;
  for (const int device : only_its_own ? std::vector{gpu} : machine.sharers_of(gpu)) {
    for (Record& record : gather<Record>(list, machine, device)) {
      if constexpr (requires { record.gpu_instance; }) {
        record.gpu_instance = machine.instance(device).gpu_instance;
        record.compute_instance = machine.instance(device).compute_instance;
      }
      records.push_back(record);
    }
  }
  return records;
}

template <typename Record>
Return list_processes(List list, Device device, unsigned* count, Record* out) {
  const auto answer = [&](Machine& machine, int gpu) {
    if (is_closed_parent(machine, gpu)) return kNoPermission;
    ++machine.gpus[gpu].process_lists;
    sleep_for(std::max(machine.get(Knob::nvml_list_time, gpu),
                       machine.get(Knob::call_costs) != 0 ? kRealListTime : 0));
    if (!Machine::settle()) return kDriverNotLoaded;
    return copy_list(machine.mig_mode(gpu) == MigMode::kOn
                         ? gather_from_instances<Record>(list, machine, gpu)
                         : gather<Record>(list, machine, gpu),
                     count, out);
  };
  return with_device(device, answer, count);
}

Return list_processes_v3(List list, Device device, unsigned* count, void* out) {
  const Machine* machine = initialized_machine();
  return machine != nullptr && machine->get(Knob::nvml_long_records) != 0
             ? list_processes(list, device, count, static_cast<LongProcess*>(out))
             : list_processes(list, device, count, static_cast<Process*>(out));
}

template <List kList>
Return list_with_names(Device device, unsigned* count, NamedProcess* out) {
  const Return result = list_processes(kList, device, count, out);
  for (NamedProcess& process : std::span(out, result == kSuccess ? *count : 0)) {
    std::ifstream command("/proc/" + std::to_string(process.pid) + "/cmdline");
    command.get(process.name, sizeof process.name, '\0');
  }
  return result;
}

// Runs `body(processes)`. Only those that are running are accounted for.
template <typename Body>
Return with_accounting(Device device, const void* out, Body body) {
  const auto answer = [&](Machine& machine, int gpu) {
    if (machine.get(Knob::nvml_accounting, gpu) == 0) return kNotSupported;
    if (!Machine::settle()) return kDriverNotLoaded;
    return body(gather<ProcessV1>(List::kCompute, machine, gpu));
  };
  return with_device(device, answer, out);
}

}  // namespace

#define PROCESS_LIST(name, list)                                            \
  NVML_API Return name(Device device, unsigned* count, ProcessV1* out) {    \
    return list_processes(list, device, count, out);                        \
  }                                                                         \
  NVML_API Return name##_v2(Device device, unsigned* count, Process* out) { \
    return list_processes(list, device, count, out);                        \
  }                                                                         \
  NVML_API Return name##_v3(Device device, unsigned* count, void* out) {    \
    return list_processes_v3(list, device, count, out);                     \
  }

PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses, List::kCompute)
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses, List::kMps)
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses, List::kGraphics)

NVML_API Return nvmlDeviceGetRunningProcessDetailList(Device device, DetailList* out) {
  if (out == nullptr || out->version != versioned<DetailList>(1) ||
      out->list > static_cast<unsigned>(List::kMps)) {
    return kInvalidArgument;
  }
  return list_processes(static_cast<List>(out->list), device, &out->count, out->processes);
}

// nvidia-smi does not use the calls above, but entries 213 to 215 of a private table, whose first
// is its size (drivers 535, 550 and 580). The other entries are empty here.
NVML_API Return nvmlInternalGetExportTable(const void** out, const void* id) {
  static constexpr char kId[] = "\xc4\xfe\x3e\x6c\xc9\x8f\x6c\x4e\xa3\x27\xee\x69\x6e\x12\xf7\xc4";
  using Entry = Return (*)(Device, unsigned*, NamedProcess*);
  static constexpr struct Table {
    size_t size = sizeof(Table);
    Entry earlier[212]{};
    Entry lists[3]{list_with_names<List::kCompute>, list_with_names<List::kMps>,
                   list_with_names<List::kGraphics>};
    Entry later[35]{};
  } kTable;
  if (out == nullptr || id == nullptr || std::memcmp(id, kId, 16) != 0) return kInvalidArgument;
  *out = &kTable;
  return kSuccess;
}

NVML_API Return nvmlDeviceGetAccountingMode(Device device, int* out) {
  return report(device, out, [](Machine& machine, int gpu) {
    return static_cast<int>(machine.get(Knob::nvml_accounting, gpu));
  });
}

NVML_API Return nvmlDeviceGetAccountingPids(Device device, unsigned* count, unsigned* out) {
  return with_accounting(device, count, [&](const std::vector<ProcessV1>& processes) {
    std::vector<unsigned> pids(processes.size());
    std::ranges::transform(processes, pids.begin(), &ProcessV1::pid);
    return copy_list(pids, count, out);
  });
}

// The peak is what the process holds now, and there are no times.
NVML_API Return nvmlDeviceGetAccountingStats(Device device, unsigned pid, AccountingStats* out) {
  return with_accounting(device, out, [&](const std::vector<ProcessV1>& processes) {
    const auto found = std::ranges::find(processes, pid, &ProcessV1::pid);
    if (found == processes.end()) return kNotFound;
    *out = {.peak_memory = found->memory, .is_running = 1};
    return kSuccess;
  });
}

}  // namespace sim::nvml
