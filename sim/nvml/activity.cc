// What NVML says is going on: utilisation and events.
#include <algorithm>
#include <chrono>
#include <map>
#include <vector>

#include "nvml/library.h"
#include "nvml/pids.h"

namespace sim::nvml {
namespace {

constexpr Nanos kSamplePeriod = 1000 * kMillisecond / 6;
constexpr Nanos kRealUtilizationTime = 2500;
constexpr uint64_t kXidEvent = 0x8;
constexpr uint64_t kSupportedEvents = 0xF;  // ECC errors and power states too; none ever occurs.

struct Utilization {
  unsigned gpu, memory;
};
struct Sample {
  unsigned pid;
  uint64_t microseconds;
  unsigned sm, memory, encoder, decoder;
};
struct LongSample {
  uint64_t microseconds;
  unsigned pid, sm, memory, encoder, decoder, jpeg, optical_flow;
};
struct SampleList {
  unsigned version, count;
  uint64_t since;
  LongSample* samples;
};
struct Event {
  Device device;
  uint64_t type, data;
  unsigned gpu_instance = kNoInstance, compute_instance = kNoInstance;
};
struct EventSet {
  std::map<int, uint64_t> xids_seen;  // By GPU.
};

// The share of the last sample period that each turn-taker had; an MPS server has its clients'.
std::map<AccountId, double> recent_percentages(Machine& machine, int gpu) {
  Schedule schedule(machine.gpus[gpu].history);
  Nanos counted = now() - kSamplePeriod;
  schedule.rewind(counted);
  std::map<AccountId, double> percentages;
  schedule.follow([&](const Schedule::Queue& queue, Nanos start, Nanos length) {
    const Nanos fresh = start + length - std::max(start, counted);
    if (fresh <= 0) return;
    percentages[queue.group] += 100.0 * static_cast<double>(fresh) / kSamplePeriod;
    counted = start + length;
  });
  return percentages;
}

unsigned whole_percent(const Machine& machine, int gpu, double percent) {
  const auto least = static_cast<double>(machine.get(Knob::utilization, gpu));
  return static_cast<unsigned>(std::min(100.0, std::max(least, percent + 0.5)));
}

template <typename Record>
Return list_samples(Device device, uint64_t since, unsigned* count, Record* out) {
  const auto gather = [&](Machine& machine, int gpu) {
    if (machine.mig_mode(gpu) == MigMode::kOn) return kNotSupported;
    using namespace std::chrono;
    const uint64_t time =
        duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
    const PidView view(machine, gpu);
    auto percentages = recent_percentages(machine, gpu);
    std::vector<Record> samples;
    for (const Account& account : machine.used_accounts()) {
      const std::optional<unsigned> pid = view.sampled(account);
      const unsigned percent = whole_percent(machine, gpu, percentages[account.id]);
      if (!pid || !account.is_on(gpu) || account.parent != 0 || percent == 0 || time <= since) {
        continue;
      }
      Record& sample = samples.emplace_back();
      sample.pid = *pid;
      sample.microseconds = time;
      sample.sm = percent;
    }
    const Return result = copy_list(samples, count, out);
    return samples.empty() ? kNotFound : result;
  };
  return with_device(device, gather, count);
}

}  // namespace

NVML_API Return nvmlDeviceGetUtilizationRates(Device device, Utilization* out) {
  const auto store = [&](Machine& machine, int gpu) {
    if (machine.mig_mode(gpu) == MigMode::kOn) return kNotSupported;
    spend(machine, kRealUtilizationTime);
    double busy = 0;
    for (const auto& [group, percent] : recent_percentages(machine, gpu)) busy += percent;
    *out = {whole_percent(machine, gpu, busy), 0};
    return kSuccess;
  };
  return with_device(device, store, out);
}

NVML_API Return nvmlDeviceGetProcessUtilization(Device device, Sample* out, unsigned* count,
                                                uint64_t since) {
  return list_samples(device, since, count, out);
}

NVML_API Return nvmlDeviceGetProcessesUtilizationInfo(Device device, SampleList* out) {
  if (out == nullptr) return kInvalidArgument;
  if (out->version != versioned<SampleList>(1)) return kVersionMismatch;
  return list_samples(device, out->since, &out->count, out->samples);
}

NVML_API Return nvmlDeviceGetSupportedEventTypes(Device device, uint64_t* out) {
  return report(device, out, [](Machine&, int) { return kSupportedEvents; });
}

NVML_API Return nvmlEventSetCreate(EventSet** out) {
  if (initialized_machine() == nullptr) return kUninitialized;
  if (out == nullptr) return kInvalidArgument;
  *out = new EventSet;
  return kSuccess;
}

NVML_API Return nvmlEventSetFree(EventSet* set) {
  delete set;
  return kSuccess;
}

NVML_API Return nvmlDeviceRegisterEvents(Device device, uint64_t types, EventSet* set) {
  const auto subscribe = [&](Machine& machine, int gpu) {
    if ((types & ~kSupportedEvents) != 0 || is_instance(gpu)) return kNotSupported;
    if ((types & kXidEvent) != 0) set->xids_seen.emplace(gpu, machine.gpus[gpu].xid_count);
    return kSuccess;
  };
  return with_device(device, subscribe, set);
}

NVML_API Return nvmlEventSetWait_v2(EventSet* set, Event* out, unsigned milliseconds) {
  const Machine* machine = initialized_machine();
  if (machine == nullptr) return kUninitialized;
  if (set == nullptr || out == nullptr) return kInvalidArgument;
  const Nanos deadline = now() + milliseconds * kMillisecond;
  while (true) {
    for (auto& [gpu, seen] : set->xids_seen) {
      const Gpu& device = machine->gpus[gpu];
      if (seen == device.xid_count) continue;
      *out = {device_handle(gpu), kXidEvent, device.xids[seen++ % device.xids.size()]};
      if (const std::vector<int> instances = machine->instances_of(gpu);
          !instances.empty() && machine->choice(Knob::mig_xids, gpu) == "instance") {
        out->gpu_instance = machine->instance(instances.front()).gpu_instance;
        out->compute_instance = machine->instance(instances.front()).compute_instance;
      }
      return kSuccess;
    }
    for (const auto& [gpu, seen] : set->xids_seen) {
      if (machine->get(Knob::gpu_lost, gpu) != 0) return kGpuIsLost;
    }
    if (now() >= deadline) return kTimeout;
    sleep_for(std::min(deadline - now(), 20 * kMillisecond));
  }
}

}  // namespace sim::nvml
