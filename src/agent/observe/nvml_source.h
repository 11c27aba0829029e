// The real devices. Each has a thread of its own, since NVML can hang for one GPU and not the rest.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "agent/observe/device_source.h"

namespace gpuslice {

// It must never be destroyed: its threads run for good, and may be stuck in the driver.
class NvmlSource final : public DeviceSource {
 public:
  explicit NvmlSource(Loop& loop);

  // Call it first. It blocks until the GPUs have answered, or some have and the rest are hung, and
  // throws Error(kNoDriver) if none has.
  void discover();

  void watch(Events events) override;
  std::vector<int> missing() const override;
  void read(const GpuUuid& gpu, bool with_utilization, OnSample done) override;
  void try_context(const GpuUuid& gpu, Completion done) override;

  // With no handle if it has not been found.
  nvidia::Gpu handle_of(const GpuUuid& gpu) const;

 private:
  struct Worker {
    int index = 0;
    // Under the mutex.
    bool has_answered = false;
    std::optional<std::pair<nvidia::Gpu, Device>> identity;  // Once it is set, it never changes.
    Callback task;
    std::condition_variable has_task;
    // The loop's own.
    bool is_reported = false;
  };

  void work(Worker& worker);
  void report_new();
  void watch_for_xids(const std::vector<nvidia::Gpu>& gpus);

  Loop& loop_;
  Events events_;
  std::list<Worker> workers_;
  std::mutex mutex_;
  std::condition_variable answered_;
};

}  // namespace gpuslice
