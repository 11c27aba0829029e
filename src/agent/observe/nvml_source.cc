#include "agent/observe/nvml_source.h"

#include <thread>

#include "agent/observe/probe.h"
#include "base/background_call.h"
#include "base/cold_start.h"

namespace gpuslice {
namespace {

// GPUs wake one after another, some seconds apart. One that is later still joins when it answers.
constexpr Milliseconds kTimeForStragglers = 10s;

// NVIDIA's Xid catalogue puts these down to the program that was running.
bool is_programs_fault(std::uint64_t xid) {
  return xid == 13 || xid == 31 || xid == 43 || xid == 45 || xid == 68 || xid == 109;
}

[[noreturn]] void throw_silent() {
  throw Error(Code::kNoDriver,
              fmt::format("the NVIDIA driver did not answer in {}", format_duration(kColdStart)),
              "check nvidia-smi");
}

}  // namespace

NvmlSource::NvmlSource(Loop& loop) : loop_(loop) {}

void NvmlSource::discover() {
  const Deadline cold_start(kColdStart);
  const std::optional<int> count = BackgroundCall(nvidia::count_gpus).result(cold_start);
  if (!count) throw_silent();
  for (int index = 0; index < *count; ++index) {
    Worker& worker = workers_.emplace_back();
    worker.index = index;
    std::thread([this, &worker] { work(worker); }).detach();
  }

  std::unique_lock lock(mutex_);
  const auto answers = [this] { return std::ranges::count(workers_, true, &Worker::has_answered); };
  const auto has_any = [this] {
    return std::ranges::any_of(workers_,
                               [](const Worker& one) { return one.identity.has_value(); });
  };
  for (auto before = answers(); before < *count; before = answers()) {
    const Milliseconds timeout = has_any() ? kTimeForStragglers : cold_start.left();
    if (!answered_.wait_for(lock, timeout, [&] { return answers() > before; })) break;
  }
  if (has_any()) return;
  if (answers() < *count) throw_silent();
  nvidia::throw_no_gpu();
}

void NvmlSource::work(Worker& worker) {
  const std::optional<nvidia::Gpu> gpu = nvidia::identify_gpu(worker.index);
  const Device device = gpu ? nvidia::device_of(*gpu) : Device();
  std::unique_lock lock(mutex_);
  worker.has_answered = true;
  answered_.notify_one();
  if (!gpu) return;
  worker.identity.emplace(*gpu, device);
  loop_.post([this] { report_new(); });
  for (;;) {
    worker.has_task.wait(lock, [&] { return bool(worker.task); });
    const Callback task = std::exchange(worker.task, nullptr);
    lock.unlock();
    task();
    lock.lock();
  }
}

void NvmlSource::watch(Events events) {
  events_ = std::move(events);
  report_new();
}

void NvmlSource::report_new() {
  std::vector<nvidia::Gpu> gpus;
  for (Worker& worker : workers_) {
    if (const std::lock_guard lock(mutex_); !worker.identity) continue;
    if (std::exchange(worker.is_reported, true)) continue;
    gpus.push_back(worker.identity->first);
    events_.found(worker.identity->second);
  }
  if (!gpus.empty()) watch_for_xids(gpus);
}

void NvmlSource::watch_for_xids(const std::vector<nvidia::Gpu>& gpus) {
  const auto deliver = [this, gpus](const nvidia::Xid& xid) {
    for (const nvidia::Gpu& gpu : gpus) {
      if (xid.gpu != nullptr && xid.gpu != gpu.handle) continue;
      events_.faulted(gpu.uuid, fmt::format("the driver reported Xid error {}", xid.number));
    }
  };
  std::thread([this, gpus, deliver] {
    for (auto* events = nvidia::subscribe_to_xids(gpus); events != nullptr;) {
      try {
        const auto xid = nvidia::wait_for_xid(events, 60s);
        if (xid && !is_programs_fault(xid->number)) loop_.post([=] { deliver(*xid); });
      } catch (const Error&) {
        std::this_thread::sleep_for(1s);  // A lost GPU fails every wait, and its reads show it.
      }
    }
  }).detach();
}

std::vector<int> NvmlSource::missing() const {
  std::vector<int> indices;
  for (const Worker& worker : workers_) {
    if (!worker.is_reported) indices.push_back(worker.index);
  }
  return indices;
}

nvidia::Gpu NvmlSource::handle_of(const GpuUuid& gpu) const {
  for (const Worker& worker : workers_) {
    if (!worker.is_reported || !worker.identity) continue;
    if (worker.identity->first.uuid == gpu) return worker.identity->first;
  }
  return {.uuid = gpu};
}

void NvmlSource::read(const GpuUuid& gpu, bool with_utilization, OnSample done) {
  const nvidia::Gpu handle = handle_of(gpu);
  Worker& worker = *std::ranges::find(workers_, handle.index, &Worker::index);
  const std::lock_guard lock(mutex_);
  worker.task = [this, handle, with_utilization, done = std::move(done)] {
    Sample sample;
    const Failure failure = failure_of([&] {
      sample.memory = nvidia::read_memory(handle);
      if (!with_utilization) return;
      sample.utilization = nvidia::utilization(handle);
      sample.utilization_by_process = nvidia::utilization_by_process(handle);
    });
    loop_.post(
        [done, failure, sample = std::move(sample)] { failure ? done(*failure) : done(sample); });
  };
  worker.has_task.notify_one();
}

void NvmlSource::try_context(const GpuUuid& gpu, Completion done) {
  loop_.in_background([gpu] { run_probe({gpu}, std::nullopt, std::nullopt); }, std::move(done));
}

}  // namespace gpuslice
