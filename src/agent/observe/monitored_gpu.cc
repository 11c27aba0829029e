#include "agent/observe/monitored_gpu.h"

#include "agent/observe/probe.h"
#include "base/log.h"
#include "protocol/status.h"

namespace gpuslice {
namespace {

// A busy driver can hold NVML up for a second or two while it makes or destroys a context.
constexpr Milliseconds kReadTimeout = 4s;
constexpr Milliseconds kXidQuarantine = 10s;

}  // namespace

MonitoredGpu::MonitoredGpu(Device device, Loop& loop, DeviceSource& source, Callback wake)
    : device_(std::move(device)), loop_(loop), source_(source), wake_(std::move(wake)) {}

void MonitoredGpu::begin_read(bool with_utilization, Awaited& awaited) {
  answer_.reset();
  ++rounds_;
  if (is_reading_) return;
  source_.read(device_.uuid, with_utilization,
               [this, arrive = awaited.expect(kReadTimeout), round = rounds_](auto answer) {
                 is_reading_ = false;
                 if (round == rounds_) answer_ = std::move(answer);  // Or else it is too old.
                 arrive();
               });
  is_reading_ = true;
}

void MonitoredGpu::finish_read() {
  std::string failure = "NVML does not answer for it";
  if (const auto* error = answer_ ? std::get_if<Error>(&*answer_) : nullptr) {
    failure = error->cause();
  } else if (answer_) {
    failure.clear();
    sample_ = std::get<DeviceSource::Sample>(std::move(*answer_));
  }
  if (failure == read_failure_) return;
  log("GPU {} {}", device_.index, failure.empty() ? "answers again" : "is unhealthy: " + failure);
  read_failure_ = failure;
}

std::string MonitoredGpu::fault() const {
  if (!device_.can.why_no_slices.empty()) return device_.can.why_no_slices;
  if (sample_.memory.compute_mode == nvidia::ComputeMode::kProhibited) {
    return "its compute mode is PROHIBITED";
  }
  return read_failure_.empty() ? xid_ : read_failure_;
}

void MonitoredGpu::note_xid(std::string description) {
  log("GPU {} is unhealthy: {}", device_.index, description);
  xid_ = std::move(description);
  ++xid_count_;
  next_recovery_ = loop_.in(kXidQuarantine);
  wake_();
}

void MonitoredGpu::try_recovery(const GpuState& gpu_state) {
  if (xid_.empty() || !read_failure_.empty() || !loop_.has_reached(next_recovery_)) return;
  if (is_too_soon_for_probe(gpu_state)) return;
  const bool locked_out = gpu_state.is_exclusive() && (gpu_state.mps || !gpu_state.tenants.empty());
  if (locked_out || !has_room_for_probe(gpu_state)) {
    // No context can be tried. Quiet, and NVML answering, are all the evidence there is.
    xid_.clear();
    return wake_();
  }
  next_recovery_ = loop_.in(kXidQuarantine);
  source_.try_context(device_.uuid, [this, count = xid_count_](const Failure& failure) {
    --contexts_being_tried_;
    if (failure || count != xid_count_) return;
    log("GPU {} works again", device_.index);
    xid_.clear();
    wake_();
  });
  ++contexts_being_tried_;
}

MonitoredGpus::MonitoredGpus(Loop& loop, DeviceSource& source, OnFault on_fault,
                             const Callback& wake)
    : source_(source) {
  const auto found = [this, &loop, wake](const Device& device) {
    MonitoredGpu& newcomer = newcomers_.emplace_back(device, loop, source_, wake);
    // A fault is the board's, and new instances do not mend it.
    const auto is_hit = [&](const MonitoredGpu& gpu) {
      return gpu.device().index.gpu == device.index.gpu && !gpu.xid().empty();
    };
    if (const auto hit = std::ranges::find_if(gpus_, is_hit); hit != gpus_.end()) {
      newcomer.note_xid(hit->xid());
    }
    wake();
  };
  const auto faulted = [this, on_fault = std::move(on_fault)](const GpuUuid& uuid,
                                                              const std::string& description) {
    for (auto* gpus : {&gpus_, &newcomers_}) {
      for (MonitoredGpu& gpu : *gpus) {
        if (gpu.device().uuid == uuid) gpu.note_xid(description);
      }
    }
    on_fault(uuid, description);
  };
  const auto gone = [this, wake](const GpuUuid& uuid) {
    const auto is_it = [&](const MonitoredGpu& gpu) { return gpu.device().uuid == uuid; };
    if (newcomers_.remove_if(is_it) == 0) leavers_.insert(uuid);
    wake();
  };
  source_.watch({found, faulted, gone});
  catch_up();
  for (const int index : missing()) log("GPU {}: {}", index, Status::kWhyMissing);
}

void MonitoredGpus::catch_up() {
  departed_.remove_if([](const MonitoredGpu& gpu) { return !gpu.awaits_an_answer(); });
  if (!is_behind()) return;
  for (auto next = gpus_.begin(); next != gpus_.end();) {
    const auto gpu = next++;
    if (leavers_.erase(gpu->device().uuid) == 0) continue;
    log("GPU {} ({}) has gone", gpu->device().index, gpu->device().uuid.text);
    departed_.splice(departed_.end(), gpus_, gpu);
  }
  for (const MonitoredGpu& gpu : newcomers_) {
    if (generation_ > 0) log("GPU {} ({}) has come", gpu.device().index, gpu.device().uuid.text);
  }
  ++generation_;
  gpus_.splice(gpus_.end(), newcomers_);
  gpus_.sort([](const auto& a, const auto& b) { return a.device().index < b.device().index; });
}

const MonitoredGpu* MonitoredGpus::find(const GpuUuid& uuid) const {
  for (const MonitoredGpu& gpu : gpus_) {
    if (gpu.device().uuid == uuid) return &gpu;
  }
  return nullptr;
}

}  // namespace gpuslice
