// NVML's answers about processes. On a GPU where the job has a cap they hold only the job's own,
// each with its charge, so that they add up to the memory that the job is shown as used.

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "abi/private_nvml.h"
#include "quota/shown.h"

namespace gpuslice::quota {
namespace {

// The first three are numbered as nvmlProcessDetailList_v1_t::mode.
enum class Query { kCompute, kGraphics, kMps, kSamples, kAccounting };

struct Pid {
  unsigned pid;
};

Buffer<ledger::Member> members_of(const Share& share) {
  Buffer<ledger::Member> members(share.record ? ledger::kMaxProcesses : 0);
  if (members.empty() || !share.record) return members;
  share.used();  // It brings this process's own charge up to date.
  members.truncate(source.view().list_members(
      *share.record, std::span<ledger::Member, ledger::kMaxProcesses>(members)));
  return members;
}

// The caller and the member may be in different PID namespaces, and NVML may know the member by a
// different number for each. So the kernel's word to the caller comes before the member's own.
template <typename Record>
const Record* find_member(const Buffer<Record>& records, const ledger::Member& member) {
  for (const std::uint32_t pid : {member.pid, member.nvml_pid}) {
    const Record* found = std::ranges::find(records, pid, &Record::pid);
    if (pid != 0 && found != records.end()) return found;
  }
  return nullptr;
}

template <typename Record>
void describe(std::uint32_t pid, Record& record) {
  record.pid = pid;
  if constexpr (requires { record.gpuInstanceId; }) {
    record.gpuInstanceId = record.computeInstanceId = UINT_MAX;  // in none, or not known
  }
  if constexpr (requires { record.name; }) {
    ledger::Text<32> path;
    std::snprintf(path.data(), path.size(), "/proc/%u/cmdline", pid);
    const int fd = open(path.data(), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    if (read(fd, record.name, sizeof record.name - 1) < 0) record.name[0] = '\0';
    close(fd);
  }
}

// One entry for each member. If NVML has none under a PID that we know, as under gVisor and WSL2,
// but the member belongs in the list, it is entered under the kernel's.
template <typename Record>
Buffer<Record> own_processes(const Buffer<Record>& all, const Buffer<ledger::Member>& members,
                             bool all_belong) {
  Buffer<Record> own(members.size());
  if (own.empty()) return own;
  Record* end = own.begin();
  for (const ledger::Member& member : members) {
    const Record* listed = find_member(all, member);
    if (listed != nullptr && std::ranges::count(own.begin(), end, listed->pid, &Record::pid) == 0) {
      *end = *listed;
    } else if (all_belong && member.pid != 0) {
      describe(member.pid, *end);
    } else {
      continue;
    }
    end++->usedGpuMemory = member.bytes;
  }
  own.truncate(end - own.begin());
  return own;
}

template <typename Record>
Buffer<Record> own_records(const Buffer<Record>& all, const Buffer<ledger::Member>& members) {
  Buffer<Record> own(all.size());
  if (own.empty()) return own;
  Record* end = own.begin();
  for (const ledger::Member& member : members) {
    const Record* first = find_member(all, member);
    if (first == nullptr || std::ranges::count(own.begin(), end, first->pid, &Record::pid) != 0) {
      continue;
    }
    end = std::copy_if(all.begin(), all.end(), end,
                       [&](const Record& record) { return record.pid == first->pid; });
  }
  own.truncate(end - own.begin());
  return own;
}

// `ask(count, records)` is NVML's own answer, as `count` and `out` are ours. `count` is not null.
template <typename Record, typename Ask>
nvmlReturn_t answer(Query query, nvmlDevice_t device, unsigned* count, Record* out, Ask ask) {
  const auto plain = [&] { return ask(count, out); };
  // Asked how much room samples need, NVML allows for those that may come before the next call.
  if (query == Query::kSamples && out == nullptr) return plain();
  return with_terms(When::kLimited, plain, [&](const ledger::Terms& terms) {
    const KeepErrno keep;
    const std::optional<Share> share = share_of(terms, device);
    if (!share) return plain();
    Buffer<Record> all;
    if (const nvmlReturn_t error = fetch_records(all, ask)) return error;

    Buffer<Record> own;
    if constexpr (requires { out->usedGpuMemory; }) {
      const bool are_clients = terms.mode == ledger::Mode::kOverlap;
      own = own_processes(all, members_of(*share),
                          query == Query::kCompute || (query == Query::kMps && are_clients));
    } else {
      own = own_records(all, members_of(*share));
    }
    const unsigned room = std::exchange(*count, own.size());
    if (own.empty()) return query == Query::kSamples ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;
    if (room < own.size() || out == nullptr) return NVML_ERROR_INSUFFICIENT_SIZE;
    std::ranges::copy(own, out);
    return NVML_SUCCESS;
  });
}

// `Record` is what the function writes, whatever it is declared to.
template <typename Record, typename Declared>
nvmlReturn_t list_as(Query query, nvmlReturn_t (*real)(nvmlDevice_t, unsigned*, Declared*),
                     nvmlDevice_t device, unsigned* count, Declared* out) {
  if (count == nullptr) return real(device, count, out);
  device = own_device(device);
  return answer(query, device, count, reinterpret_cast<Record*>(out),
                [=](unsigned* size, Record* records) {
                  return real(device, size, reinterpret_cast<Declared*>(records));
                });
}

// 535.54 for "535.54.03" is 535'054. Zero if NVML does not say.
unsigned driver_release() {
  ledger::Text<NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE> text{};
  if (REAL(nvmlSystemGetDriverVersion)(text.data(), text.size() - 1) != NVML_SUCCESS) return 0;
  const char* next = text.data();
  const auto take_number = [&] {
    unsigned number = 0;
    for (; *next >= '0' && *next <= '9'; ++next) number = 10 * number + (*next - '0');
    if (*next == '.') ++next;
    return number;
  };
  const unsigned major = take_number();
  return 1000 * major + take_number();
}

// From 535.43 the records of these calls were longer, until 535.104 took that back:
// test_every_version_of_every_list_holds_only_the_slices_processes.
nvmlReturn_t list_v3(Query query, decltype(&nvmlDeviceGetComputeRunningProcesses_v3) real,
                     nvmlDevice_t device, unsigned* count, nvmlProcessInfo_t* out) {
  const unsigned release = driver_release();
  return release >= 535'043 && release < 535'104
             ? list_as<nvmlProcessDetail_v1_t>(query, real, device, count, out)
             : list_as<nvmlProcessInfo_t>(query, real, device, count, out);
}

constinit std::atomic<const PrivateNvmlTable*> real_table = nullptr;

// The table is fetched before NVML starts, so it is only here that the driver can be asked what it
// is. Where the records' layout is not known, they are not touched.
template <Query kQuery, PrivateProcessList PrivateNvmlTable::*kEntry>
nvmlReturn_t list_privately(nvmlDevice_t device, unsigned* count, PrivateProcessInfo* out) {
  const PrivateProcessList real = real_table.load()->*kEntry;
  const unsigned major = driver_release() / 1000;
  return major >= kFirstKnownDriver && major <= kLastKnownDriver
             ? list_as<PrivateProcessInfo>(kQuery, real, device, count, out)
             : real(device, count, out);
}

// A copy with our lists in it; or the table itself, if it is not as expected.
const void* with_own_lists(const PrivateNvmlTable* table) {
  constexpr std::size_t kLargest = 65536;
  if (table->size < sizeof *table || table->size > kLargest ||
      table->compute_processes == nullptr || table->mps_processes == nullptr ||
      table->graphics_processes == nullptr) {
    return table;
  }
  auto* copy = reinterpret_cast<PrivateNvmlTable*>(allocate_for_ever<std::byte>(table->size));
  if (copy == nullptr) return table;
  std::memcpy(copy, table, table->size);
  real_table = table;
  copy->compute_processes = list_privately<Query::kCompute, &PrivateNvmlTable::compute_processes>;
  copy->mps_processes = list_privately<Query::kMps, &PrivateNvmlTable::mps_processes>;
  copy->graphics_processes =
      list_privately<Query::kGraphics, &PrivateNvmlTable::graphics_processes>;
  return copy;
}

}  // namespace
}  // namespace gpuslice::quota

using namespace gpuslice::quota;

#define GPUSLICE_PROCESS_LIST(name, query)                                               \
  nvmlReturn_t name(nvmlDevice_t device, unsigned* count, nvmlProcessInfo_v1_t* out) {   \
    return list_as<nvmlProcessInfo_v1_t>(query, REAL(name), device, count, out);         \
  }                                                                                      \
  nvmlReturn_t name##_v2(nvmlDevice_t device, unsigned* count, nvmlProcessInfo_t* out) { \
    return list_as<nvmlProcessInfo_t>(query, REAL(name##_v2), device, count, out);       \
  }                                                                                      \
  nvmlReturn_t name##_v3(nvmlDevice_t device, unsigned* count, nvmlProcessInfo_t* out) { \
    return list_v3(query, REAL(name##_v3), device, count, out);                          \
  }

GPUSLICE_PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses, Query::kCompute)
GPUSLICE_PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses, Query::kGraphics)
GPUSLICE_PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses, Query::kMps)

nvmlReturn_t nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t device,
                                                   nvmlProcessDetailList_v1_t* list) {
  const auto real = REAL(nvmlDeviceGetRunningProcessDetailList);
  if (list == nullptr || list->version != nvmlProcessDetailList_v1 ||
      list->mode > static_cast<unsigned>(Query::kMps)) {
    return real(device, list);
  }
  device = own_device(device);
  return answer(static_cast<Query>(list->mode), device, &list->numProcArrayEntries, list->procArray,
                [&](unsigned* count, nvmlProcessDetail_v1_t* records) {
                  nvmlProcessDetailList_v1_t request{list->version, list->mode, *count, records};
                  const nvmlReturn_t result = real(device, &request);
                  *count = request.numProcArrayEntries;
                  return result;
                });
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device,
                                             nvmlProcessUtilizationSample_t* samples,
                                             unsigned* count, unsigned long long since) {
  const auto real = REAL(nvmlDeviceGetProcessUtilization);
  if (count == nullptr) return real(device, samples, count, since);
  return answer(Query::kSamples, device, count, samples,
                [=](unsigned* size, nvmlProcessUtilizationSample_t* records) {
                  return real(device, records, size, since);
                });
}

nvmlReturn_t nvmlDeviceGetProcessesUtilizationInfo(nvmlDevice_t device,
                                                   nvmlProcessesUtilizationInfo_v1_t* list) {
  const auto real = REAL(nvmlDeviceGetProcessesUtilizationInfo);
  if (list == nullptr || list->version != nvmlProcessesUtilizationInfo_v1)
    return real(device, list);
  return answer(Query::kSamples, device, &list->processSamplesCount, list->procUtilArray,
                [&](unsigned* count, nvmlProcessUtilizationInfo_v1_t* records) {
                  nvmlProcessesUtilizationInfo_v1_t request{list->version, *count,
                                                            list->lastSeenTimeStamp, records};
                  const nvmlReturn_t result = real(device, &request);
                  *count = request.processSamplesCount;
                  return result;
                });
}

nvmlReturn_t nvmlDeviceGetAccountingPids(nvmlDevice_t device, unsigned* count, unsigned* pids) {
  return list_as<Pid>(Query::kAccounting, REAL(nvmlDeviceGetAccountingPids), device, count, pids);
}

nvmlReturn_t nvmlDeviceGetAccountingStats(nvmlDevice_t device, unsigned pid,
                                          nvmlAccountingStats_st* stats) {
  const auto ask = [=] { return REAL(nvmlDeviceGetAccountingStats)(device, pid, stats); };
  return with_terms(When::kLimited, ask, [=](const gpuslice::ledger::Terms& terms) {
    if (const nvmlReturn_t error = ask()) return error;
    const std::optional<Share> share = share_of(terms, device);
    const auto is_it = [=](const auto& one) { return one.pid == pid || one.nvml_pid == pid; };
    return !share || std::ranges::any_of(members_of(*share), is_it) ? NVML_SUCCESS
                                                                    : NVML_ERROR_NOT_FOUND;
  });
}

nvmlReturn_t nvmlInternalGetExportTable(const void** table, const void* id) {
  const nvmlReturn_t result = REAL(nvmlInternalGetExportTable)(table, id);
  const bool is_limited = source.open() == CUDA_SUCCESS && source.origin() != Origin::kNone;
  if (result == NVML_SUCCESS && is_limited && *table != nullptr &&
      std::memcmp(id, kPrivateNvmlTableId.data(), kPrivateNvmlTableId.size()) == 0) {
    *table = with_own_lists(static_cast<const PrivateNvmlTable*>(*table));
  }
  return result;
}
