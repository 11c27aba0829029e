// A GPU that may stop answering, or report a fault, without taking the agent with it.
#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <mutex>

#include "agent/event_loop.h"
#include "nvidia/nvml.h"
#include "policy/gpu_state.h"

namespace gpuslice {

class MonitoredGpu {
 public:
  struct Sample {
    nvidia::Reading memory;
    std::optional<int> utilization;
    std::optional<std::map<pid_t, int>> utilization_by_process;
  };

  // It starts a thread that runs for good, and that its destructor would wait for.
  explicit MonitoredGpu(nvidia::Gpu identity);

  const nvidia::Gpu& identity() const { return identity_; }

  // Two steps, so that all GPUs are read at once. A read that is overdue is not waited for again.
  void begin_read(bool with_utilization);
  void finish_read(Deadline deadline);
  const Sample& sample() const { return sample_; }  // the last that succeeded

  // Why the GPU takes no jobs; empty if it is healthy.
  std::string fault() const;
  bool may_recover() const { return !read_failure_.empty() || !xid_.empty(); }

  void note_xid(std::string description);
  // After an Xid has had time to pass, a new context shows whether the GPU works again.
  void try_recovery(EventLoop& loop, const GpuState& gpu_state,
                    const EventLoop::Callback& on_change);

 private:
  [[noreturn]] void serve();

  const nvidia::Gpu identity_;
  Sample sample_;
  std::string read_failure_;
  std::future<Sample> reading_;
  bool overdue_ = false;

  std::string xid_;
  Deadline next_recovery_{0ms};
  int xid_count_ = 0;

  std::mutex mutex_;
  std::condition_variable task_ready_;
  std::packaged_task<Sample()> task_;
};

struct MonitoredGpus : std::list<MonitoredGpu> {
  std::vector<int> missing;  // by index, since they did not tell their UUIDs
};

// They last as long as the process. Throws Error(kNoDriver), also if the driver hangs.
MonitoredGpus& find_gpus();
// Null if it is not among them, as when an adopted slice's GPU has been lost.
const MonitoredGpu* find_gpu(const GpuUuid& uuid, const MonitoredGpus& gpus);

// Calls back on the loop for each Xid error that is the GPU's fault and not a program's.
void watch_for_xids(EventLoop& loop, MonitoredGpus& gpus,
                    std::function<void(MonitoredGpu&, std::string)> on_xid);

}  // namespace gpuslice
