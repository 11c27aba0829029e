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

Error gone_error() { return {Code::kNotFound, "it is no longer there"}; }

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
    return std::ranges::any_of(workers_, [](const Worker& one) { return !one.found.empty(); });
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
  std::optional<nvidia::Gpu> gpu = nvidia::identify_gpu(worker.index);
  // One that can say no more is listed all the same, and its reads say what is wrong.
  if (gpu && failure_of([&] { look_again(worker, *gpu); })) publish(worker, {*gpu});
  std::unique_lock lock(mutex_);
  worker.has_answered = true;
  answered_.notify_one();
  while (gpu) {
    worker.has_reads.wait(lock, [&] { return !worker.reads.empty(); });
    lock.unlock();
    // This comes first because the handle of an instance that has gone may now be another's.
    const Failure failure = failure_of([&] { look_again(worker, *gpu); });
    lock.lock();
    const std::vector<Read> reads = std::exchange(worker.reads, {});
    lock.unlock();
    for (const Read& read : reads) serve(worker, read, failure);
    lock.lock();
  }
}

void NvmlSource::look_again(Worker& worker, nvidia::Gpu& gpu) {
  if (gpu.memory_kind == MemoryKind::kHosts && gpu.size == 0) gpu.size = probe_size(gpu.uuid);
  publish(worker, nvidia::devices_on(gpu));
}

void NvmlSource::publish(Worker& worker, const std::vector<nvidia::Gpu>& devices) {
  if (std::ranges::equal(devices, worker.found, {}, {}, &Found::gpu)) return;
  std::vector<Found> found;
  found.reserve(devices.size());
  for (const nvidia::Gpu& gpu : devices) found.push_back({gpu, nvidia::device_of(gpu)});
  const std::lock_guard lock(mutex_);
  worker.found = std::move(found);
  loop_.post([this] { report_changes(); });
}

void NvmlSource::serve(const Worker& worker, const Read& read, Failure failure) {
  const auto found =
      std::ranges::find(worker.found, read.device, [](const Found& one) { return one.gpu.uuid; });
  Sample sample;
  if (found == worker.found.end()) failure = gone_error();
  if (!failure) {
    failure = failure_of([&] {
      sample.memory = nvidia::read_memory(found->gpu);
      if (!read.with_utilization) return;
      sample.utilization = nvidia::utilization(found->gpu);
      sample.utilization_by_process = nvidia::utilization_by_process(found->gpu);
    });
  }
  loop_.post([done = read.done, failure, sample = std::move(sample)] {
    failure ? done(*failure) : done(sample);
  });
}

void NvmlSource::watch(Events events) {
  events_ = std::move(events);
  report_changes();
}

void NvmlSource::report_changes() {
  std::vector<const Worker*> newcomers;
  for (Worker& worker : workers_) {
    std::unique_lock lock(mutex_);
    const std::vector<Found> before = std::exchange(worker.reported, worker.found);
    lock.unlock();
    const auto lacks = [](const std::vector<Found>& list, const Found& one) {
      return std::ranges::count(list, one.device, &Found::device) == 0;
    };
    for (const Found& one : before) {
      if (lacks(worker.reported, one)) events_.gone(one.device.uuid);
    }
    for (const Found& one : worker.reported) {
      if (lacks(before, one)) events_.found(one.device);
    }
    if (before.empty() && !worker.reported.empty()) newcomers.push_back(&worker);
  }
  if (!newcomers.empty()) watch_for_xids(newcomers);
}

// Which instance a fault belongs to is not documented, so it is taken to have reached them all.
void NvmlSource::watch_for_xids(const std::vector<const Worker*>& workers) {
  const auto deliver = [this, workers](const nvidia::Xid& xid) {
    for (const Worker* worker : workers) {
      for (const auto& [gpu, device] : worker->reported) {
        if (xid.gpu != nullptr && xid.gpu != gpu.board) continue;
        events_.faulted(gpu.uuid, fmt::format("the driver reported Xid error {}", xid.number));
      }
    }
  };
  std::vector<nvidia::Gpu> gpus;
  gpus.reserve(workers.size());
  for (const Worker* worker : workers) gpus.push_back(worker->reported.front().gpu);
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
    if (worker.reported.empty()) indices.push_back(worker.index);
  }
  return indices;
}

nvidia::Gpu NvmlSource::handle_of(const GpuUuid& gpu) const {
  for (const Worker& worker : workers_) {
    for (const Found& one : worker.reported) {
      if (one.gpu.uuid == gpu) return one.gpu;
    }
  }
  return {.uuid = gpu};
}

void NvmlSource::read(const GpuUuid& gpu, bool with_utilization, OnSample done) {
  const nvidia::Gpu found = handle_of(gpu);
  if (found.handle == nullptr) return loop_.post([done = std::move(done)] { done(gone_error()); });
  Worker& worker = *std::ranges::find(workers_, found.index.gpu, &Worker::index);
  const std::lock_guard lock(mutex_);
  worker.reads.push_back({gpu, with_utilization, std::move(done)});
  worker.has_reads.notify_one();
}

void NvmlSource::try_context(const GpuUuid& gpu, Completion done) {
  loop_.in_background([gpu] { run_probe({gpu}, std::nullopt, std::nullopt); }, std::move(done));
}

}  // namespace gpuslice
