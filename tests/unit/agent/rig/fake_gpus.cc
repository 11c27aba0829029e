#include "rig/fake_gpus.h"

#include <utility>

namespace gpuslice::rig {

FakeGpu::FakeGpu(int index, Loop& loop)
    : device_{.uuid = {fmt::format("GPU-{0:08x}-0000-0000-0000-{0:012x}", index)},
              .index = index,
              .name = "Fake GPU"},
      loop_(loop) {}

void FakeGpu::allocate(pid_t pid, Bytes amount, Milliseconds delay) {
  allocations_.push_back({pid, amount, loop_.in(delay)});
}

void FakeGpu::free_all_of(pid_t pid, Milliseconds drain) {
  for (Allocation& one : allocations_) {
    if (one.pid != pid) continue;
    one.pid = 0;
    one.until = loop_.in(loop_.has_reached(one.from) ? drain : 0ms);
  }
  std::erase_if(allocations_, [&](const Allocation& one) { return loop_.has_reached(one.until); });
}

Bytes FakeGpu::taken() const {
  Bytes sum = 0;
  for (const Allocation& one : allocations_) sum += loop_.has_reached(one.until) ? 0 : one.amount;
  return sum;
}

Bytes FakeGpu::draining() const {
  Bytes sum = 0;
  for (const Allocation& one : allocations_) {
    if (one.pid == 0 && !loop_.has_reached(one.until)) sum += one.amount;
  }
  return sum;
}

nvidia::Reading FakeGpu::reading() const {
  constexpr Bytes kReserved = 256 * kMiB;
  nvidia::Reading reading{.total = kCapacity + kReserved, .reserved = kReserved};
  std::map<pid_t, Bytes> listed;
  for (const Allocation& one : allocations_) {
    if (!loop_.has_reached(one.from) || loop_.has_reached(one.until)) continue;
    reading.used += one.amount;
    if (one.pid != 0) listed[one.pid] += one.amount;
  }
  for (const auto& [pid, memory] : listed) reading.processes.push_back({pid, memory});
  return reading;
}

void FakeGpu::read(DeviceSource::OnSample done) {
  if (is_hung_) {
    session_.held_read = std::move(done);
    return;
  }
  ++reads;
  session_.answer =
      loop_.after(read_time, [done = std::move(done), failure = read_failure, reading = reading()] {
        failure ? done(*failure) : done(DeviceSource::Sample{reading});
      });
}

void FakeGpu::announce() {
  if (is_hung_ || !session_.events.found || std::exchange(session_.is_announced, true)) return;
  session_.events.found(device_);
}

void FakeGpu::wake() {
  is_hung_ = false;
  loop_.post([this] { announce(); });
  if (session_.held_read) read(std::exchange(session_.held_read, nullptr));
}

void FakeGpu::report_xid() {
  if (!session_.is_announced) return;
  loop_.post([this] { session_.events.faulted(device_.uuid, "the driver reported Xid error 79"); });
}

FakeGpus::FakeGpus(int count, Loop& loop) : loop_(loop) {
  for (int index = 0; index < count; ++index) gpus_.emplace_back(index, loop);
}

FakeGpu& FakeGpus::operator[](const GpuUuid& uuid) {
  return *std::ranges::find(gpus_, uuid, [](const FakeGpu& gpu) { return gpu.device().uuid; });
}

void FakeGpus::forget_agent() {
  for (FakeGpu& gpu : gpus_) gpu.session_ = {};
}

void FakeGpus::watch(Events events) {
  for (FakeGpu& gpu : gpus_) {
    gpu.session_.events = events;
    gpu.announce();
  }
}

std::vector<int> FakeGpus::missing() const {
  std::vector<int> indices;
  for (const FakeGpu& gpu : gpus_) {
    if (!gpu.session_.is_announced) indices.push_back(gpu.device().index.gpu);
  }
  return indices;
}

void FakeGpus::read(const GpuUuid& gpu, bool, OnSample done) { (*this)[gpu].read(std::move(done)); }

void FakeGpus::try_context(const GpuUuid& gpu, Completion done) {
  const auto attempt = [failure = (*this)[gpu].context_failure] {
    if (failure) throw Error(*failure);
  };
  loop_.in_background(attempt, std::move(done));
}

pid_t invent_pid() {
  static pid_t last = 5'000'000;
  return ++last;
}

}  // namespace gpuslice::rig
