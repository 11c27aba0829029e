#include "agent/observe/monitored_gpu.h"

#include <thread>

#include "agent/observe/probe.h"
#include "base/cold_start.h"
#include "base/log.h"
#include "protocol/status.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kDiscoveryPatience = kColdStart;
constexpr Milliseconds kXidQuarantine = 10s;

// NVIDIA's Xid catalogue puts these down to the program that was running.
bool is_programs_fault(std::uint64_t xid) {
  return xid == 13 || xid == 31 || xid == 43 || xid == 45 || xid == 68 || xid == 109;
}

}  // namespace

MonitoredGpu::MonitoredGpu(nvidia::Gpu identity) : identity_(std::move(identity)) {
  std::thread([this] { serve(); }).detach();
}

void MonitoredGpu::serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    task_ready_.wait(lock, [this] { return task_.valid(); });
    std::packaged_task<Sample()> task = std::move(task_);
    lock.unlock();
    task();
  }
}

void MonitoredGpu::begin_read(bool with_utilization) {
  if (overdue_ && reading_.wait_for(0ms) != std::future_status::ready) return;
  overdue_ = false;
  {
    const std::lock_guard lock(mutex_);
    task_ = std::packaged_task<Sample()>([this, with_utilization] {
      Sample sample{nvidia::read_memory(identity_)};
      if (with_utilization) {
        sample.utilization = nvidia::utilization(identity_);
        sample.utilization_by_process = nvidia::utilization_by_process(identity_);
      }
      return sample;
    });
    reading_ = task_.get_future();
  }
  task_ready_.notify_one();
}

void MonitoredGpu::finish_read(Deadline deadline) {
  std::string failure;
  overdue_ = overdue_ || reading_.wait_for(deadline.left()) != std::future_status::ready;
  try {
    if (overdue_) throw Error(Code::kGpuFault, "NVML does not answer for it");
    sample_ = reading_.get();
  } catch (const Error& error) {
    failure = error.cause();
  }
  if (failure == read_failure_) return;
  log("GPU {} {}", identity_.index, failure.empty() ? "answers again" : "is unhealthy: " + failure);
  read_failure_ = failure;
}

std::string MonitoredGpu::fault() const {
  if (identity_.mig) return "it is in MIG mode, which gpuslice does not support";
  if (sample_.memory.compute_mode == nvidia::ComputeMode::kProhibited) {
    return "its compute mode is PROHIBITED";
  }
  return read_failure_.empty() ? xid_ : read_failure_;
}

void MonitoredGpu::note_xid(std::string description) {
  log("GPU {} is unhealthy: {}", identity_.index, description);
  xid_ = std::move(description);
  ++xid_count_;
  next_recovery_ = Deadline(kXidQuarantine);
}

void MonitoredGpu::try_recovery(EventLoop& loop, const GpuState& gpu_state,
                                const EventLoop::Callback& on_change) {
  if (xid_.empty() || !read_failure_.empty() || !next_recovery_.passed()) return;
  const bool locked_out = gpu_state.is_exclusive() && (gpu_state.mps || !gpu_state.tenants.empty());
  if (locked_out || !has_room_for_probe(gpu_state)) {
    // No context can be tried. Quiet, and NVML answering, are all the evidence there is.
    xid_.clear();
    return on_change();
  }
  next_recovery_ = Deadline(kXidQuarantine);
  loop.in_background([uuid = identity_.uuid] { run_probe({uuid}, std::nullopt, std::nullopt); },
                     [this, on_change, count = xid_count_](const std::optional<Error>& failure) {
                       if (failure || count != xid_count_) return;
                       log("GPU {} works again", identity_.index);
                       xid_.clear();
                       on_change();
                     });
}

MonitoredGpus& find_gpus() {
  std::packaged_task task([] {
    const std::vector<nvidia::Gpu> answering = nvidia::discover_gpus();
    return std::pair(answering, nvidia::missing_gpus(answering));
  });
  auto found = task.get_future();
  std::thread(std::move(task)).detach();
  if (found.wait_for(kDiscoveryPatience) != std::future_status::ready) {
    throw Error(
        Code::kNoDriver,
        fmt::format("the NVIDIA driver did not answer in {}", format_duration(kDiscoveryPatience)),
        "check nvidia-smi");
  }
  auto [answering, missing] = found.get();
  MonitoredGpus& gpus = *new MonitoredGpus;
  gpus.missing = std::move(missing);
  for (nvidia::Gpu& gpu : answering) gpus.emplace_back(std::move(gpu));
  for (const int index : gpus.missing) log("GPU {}: {}", index, Status::kWhyMissing);
  return gpus;
}

const MonitoredGpu* find_gpu(const GpuUuid& uuid, const MonitoredGpus& gpus) {
  for (const MonitoredGpu& gpu : gpus) {
    if (gpu.identity().uuid == uuid) return &gpu;
  }
  return nullptr;
}

void watch_for_xids(EventLoop& loop, MonitoredGpus& gpus,
                    std::function<void(MonitoredGpu&, std::string)> on_xid) {
  std::vector<nvidia::Gpu> identities;
  for (const MonitoredGpu& gpu : gpus) identities.push_back(gpu.identity());
  const auto deliver = [&gpus, on_xid = std::move(on_xid)](const nvidia::Xid& xid) {
    for (MonitoredGpu& gpu : gpus) {
      if (xid.gpu != nullptr && xid.gpu != gpu.identity().handle) continue;
      on_xid(gpu, fmt::format("the driver reported Xid error {}", xid.number));
    }
  };
  std::thread([&loop, identities, deliver] {
    for (auto* events = nvidia::subscribe_to_xids(identities); events != nullptr;) {
      try {
        const auto xid = nvidia::wait_for_xid(events, 60s);
        if (xid && !is_programs_fault(xid->number)) loop.post([=] { deliver(*xid); });
      } catch (const Error&) {
        std::this_thread::sleep_for(1s);  // A lost GPU fails every wait, and its reads show it.
      }
    }
  }).detach();
}

}  // namespace gpuslice
