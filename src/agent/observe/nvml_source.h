// The real devices. Each GPU has a thread of its own, since NVML can hang for one GPU and not the
// rest.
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
  struct Found {
    nvidia::Gpu gpu;
    Device device;
    bool operator==(const Found&) const = default;
  };
  struct Read {
    GpuUuid device;
    bool with_utilization;
    OnSample done;
  };
  struct Worker {
    int index = 0;
    // Under the mutex.
    bool has_answered = false;
    std::vector<Found> found;  // the GPU, or its instances; only its own thread changes this
    std::vector<Read> reads;
    std::condition_variable has_reads;
    // The loop's own.
    std::vector<Found> reported;
  };

  void work(Worker& worker);
  void look_again(Worker& worker, nvidia::Gpu& gpu);
  void publish(Worker& worker, const std::vector<nvidia::Gpu>& devices);
  void serve(const Worker& worker, const Read& read, Failure failure);
  void report_changes();
  void watch_for_xids(const std::vector<const Worker*>& workers);

  Loop& loop_;
  Events events_;
  std::list<Worker> workers_;
  std::mutex mutex_;
  std::condition_variable answered_;
};

}  // namespace gpuslice
