// GPUs as NVML shows them, with the driver's delays in giving out memory and in taking it back.
#pragma once

#include "agent/observe/device_source.h"

namespace gpuslice::rig {

class FakeGpu {
 public:
  static constexpr Bytes kCapacity = 16 * kGiB;  // beyond what the driver reserves

  FakeGpu(int index, Loop& loop);

  const Device& device() const { return device_; }

  void allocate(pid_t pid, Bytes amount, Milliseconds delay = 0ms);
  // NVML stops listing the process at once, but its memory stays in use while it drains.
  void free_all_of(pid_t pid, Milliseconds drain = 0ms);
  Bytes taken() const;  // with what is being allocated, and what is draining
  Bytes draining() const;

  // Meanwhile reads get no answer, and an agent that starts does not find it.
  void hang() { is_hung_ = true; }
  void wake();
  bool is_hung() const { return is_hung_; }
  void report_xid();

  std::optional<Error> read_failure;
  std::optional<Error> context_failure;
  Milliseconds read_time = 1ms;  // The figures are those of a read's start.
  int reads = 0;

 private:
  friend class FakeGpus;

  struct Allocation {
    pid_t pid;  // 0 once it has ended
    Bytes amount;
    Moment from;
    Moment until = Moment::max();
  };

  void announce();
  void read(DeviceSource::OnSample done);
  nvidia::Reading reading() const;

  Device device_;
  Loop& loop_;
  std::vector<Allocation> allocations_;
  bool is_hung_ = false;

  // Of the agent that is running.
  struct Session {
    DeviceSource::Events events;
    bool is_announced = false;
    DeviceSource::OnSample held_read;
    Watch answer;
  } session_;
};

class FakeGpus final : public DeviceSource {
 public:
  FakeGpus(int count, Loop& loop);

  FakeGpu& operator[](int index) { return gpus_.at(index); }
  FakeGpu& operator[](const GpuUuid& uuid);
  int size() const { return static_cast<int>(gpus_.size()); }
  auto begin() { return gpus_.begin(); }
  auto end() { return gpus_.end(); }

  void forget_agent();

  void watch(Events events) override;
  std::vector<int> missing() const override;
  void read(const GpuUuid& gpu, bool with_utilization, OnSample done) override;
  void try_context(const GpuUuid& gpu, Completion done) override;

 private:
  Loop& loop_;
  std::vector<FakeGpu> gpus_;
};

// A new one each time, and beyond any that a real process can have.
pid_t invent_pid();

}  // namespace gpuslice::rig
