// GPUs that may stop answering, or report a fault, without taking the agent with them.
#pragma once

#include <list>
#include <set>

#include "agent/awaited.h"
#include "agent/observe/device_source.h"
#include "policy/gpu_state.h"

namespace gpuslice {

class MonitoredGpu {
 public:
  // `wake` is called when its health may have changed.
  MonitoredGpu(Device device, Loop& loop, DeviceSource& source, Callback wake);

  const Device& device() const { return device_; }

  // Two steps, so that all GPUs are read at once. A read that is overdue is not waited for again.
  void begin_read(bool with_utilization, Awaited& awaited);
  void finish_read();
  const DeviceSource::Sample& sample() const { return sample_; }  // the last that succeeded
  bool has_answered() const { return read_failure_.empty(); }     // in this round

  // Why the GPU takes no jobs; empty if it is healthy.
  std::string fault() const;
  bool may_recover() const { return !read_failure_.empty() || !xid_.empty(); }

  bool awaits_an_answer() const { return is_reading_ || contexts_being_tried_ > 0; }

  const std::string& xid() const { return xid_; }  // empty once it has recovered
  void note_xid(std::string description);
  // After an Xid has had time to pass, a new context shows whether the GPU works again.
  void try_recovery(const GpuState& gpu_state);

 private:
  const Device device_;
  Loop& loop_;
  DeviceSource& source_;
  Callback wake_;

  DeviceSource::Sample sample_;
  std::string read_failure_;
  std::uint64_t rounds_ = 0;
  bool is_reading_ = false;
  std::optional<std::variant<DeviceSource::Sample, Error>> answer_;

  std::string xid_;
  Moment next_recovery_;
  int xid_count_ = 0;
  int contexts_being_tried_ = 0;
};

// In the order of their indices.
class MonitoredGpus {
 public:
  using OnFault = std::function<void(const GpuUuid&, const std::string& description)>;
  MonitoredGpus(Loop& loop, DeviceSource& source, OnFault on_fault, const Callback& wake);

  // Takes in the GPUs that have been found since, and drops those that have gone. It is for the
  // start of a round, so that every GPU of a round has been read.
  void catch_up();
  bool is_behind() const { return !newcomers_.empty() || !leavers_.empty(); }
  // Changes whenever the list does.
  int generation() const { return generation_; }

  // Null if it is not among them, as when an adopted slice's GPU has been lost.
  const MonitoredGpu* find(const GpuUuid& uuid) const;
  std::vector<int> missing() const { return source_.missing(); }

  std::size_t size() const { return gpus_.size(); }
  auto begin() { return gpus_.begin(); }
  auto end() { return gpus_.end(); }
  auto begin() const { return gpus_.begin(); }
  auto end() const { return gpus_.end(); }

 private:
  DeviceSource& source_;
  std::list<MonitoredGpu> gpus_;
  std::list<MonitoredGpu> newcomers_;
  std::set<GpuUuid> leavers_;
  std::list<MonitoredGpu> departed_;  // until the answers that they are owed have come
  int generation_ = 0;
};

}  // namespace gpuslice
