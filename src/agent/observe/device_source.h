// Where the agent learns about its devices. Answers arrive on the loop, and may never arrive.
#pragma once

#include <map>
#include <variant>

#include "agent/loop.h"
#include "nvidia/nvml.h"
#include "slices/device.h"

namespace gpuslice {

class DeviceSource {
 public:
  struct Sample {
    nvidia::Reading memory;
    std::optional<int> utilization;
    std::optional<std::map<pid_t, int>> utilization_by_process;
  };
  using OnSample = std::function<void(std::variant<Sample, Error>)>;

  struct Events {
    std::function<void(const Device&)> found;
    // An error that is the device's fault, and not a program's.
    std::function<void(const GpuUuid&, const std::string& description)> faulted;
    // Somebody has changed a GPU's MIG instances. A read of any of its devices brings that to
    // light, and then this and `found` come before the read's answer.
    std::function<void(const GpuUuid&)> gone;
  };

  virtual ~DeviceSource() = default;

  // Reports the devices that are known before it returns. One that was hung may follow later.
  virtual void watch(Events events) = 0;
  // The indices of those that have not said who they are.
  virtual std::vector<int> missing() const = 0;

  // One at a time for each device.
  virtual void read(const GpuUuid& gpu, bool with_utilization, OnSample done) = 0;
  // Has a real client make a context there.
  virtual void try_context(const GpuUuid& gpu, Completion done) = 0;
};

}  // namespace gpuslice
