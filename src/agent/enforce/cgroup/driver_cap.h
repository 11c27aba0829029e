// The driver's own cap on a cgroup's memory. It stands behind the quota library, and holds the
// processes that the library cannot: a static program, or one that has dropped it.
#pragma once

#include <map>

#include "agent/enforce/enforcer.h"
#include "nvidia/nvml.h"

namespace gpuslice {

class DriverCapEnforcer final : public Enforcer {
 public:
  DriverCapEnforcer(Node node, std::function<nvidia::Gpu(const GpuUuid&)> handle_of);

  void describe(const Device& device, GpuState& gpu_state) const override;
  void maintain(GpuStates) override { tend_all(); }
  void report(const GpuState& gpu_state, GpuStatus& status) const override;
  void vet(const Slice& wanted, pid_t caller, const Completion& done) override;
  void confirm(RunningSlice& running, const Occasion& occasion, const Completion& done) override;
  bool lets_go(RunningSlice& running) override;
  void configure(const Config& config) override { setting_ = config.driver_cap; }

 private:
  // Nothing takes a cap off.
  using Limits = std::map<GpuUuid, std::optional<Bytes>>;

  struct Confirmation {
    SliceId slice;
    Occasion occasion;
    Completion done;  // empty once it has been answered
    Watch timeout;
  };
  using Confirmations = std::vector<std::shared_ptr<Confirmation>>;

  // A cgroup. The containers of a pod share one, whose cap is then the sum of theirs.
  struct Group {
    CappedCgroup cgroup;
    bool is_working = false;
    Limits tried;                 // the last that it was to be given
    std::set<GpuUuid> capped_on;  // where it may have a cap of ours
    int failures = 0;             // in a row
    Moment next_check;            // or, while it is working, when the step is overdue
    Confirmations waiting;        // for the next step
    Confirmations served;         // by the step under way
  };

  std::string why_not_on(const Device& device) const;
  std::vector<GpuUuid> gpus_with_caps() const;
  std::set<std::string> own_directories() const;
  std::shared_ptr<Confirmation> expect(SliceId slice, const Occasion& occasion,
                                       const Completion& done);
  // A failure to find it, or one that `use` throws, is the confirmation's answer.
  void look_for_cgroup(const Slice& slice, const std::shared_ptr<Confirmation>& confirmation,
                       std::function<void(const CappedCgroup&)> use);
  void locate(const Slice& slice, const std::shared_ptr<Confirmation>& confirmation);
  void await_cap(const CappedCgroup& cgroup, const std::shared_ptr<Confirmation>& confirmation);
  void answer(Confirmation& confirmation, const Failure& failure);
  static bool awaits(const Confirmations& confirmations, const Slice& slice);
  Group& group_of(const CappedCgroup& cgroup);
  std::vector<RunningSlice*> slices_in(const Group& group) const;
  bool counts(const RunningSlice& running, const Group& group) const;
  void leave_room_for_others(Limits& limits, const std::vector<const RunningSlice*>& counted) const;
  Limits limits_of(const Group& group) const;
  void tend_all();
  void tend(Group& group);
  void conclude(Group& group, const Failure& failure);

  Node node_;
  std::function<nvidia::Gpu(const GpuUuid&)> handle_of_;
  DriverCap setting_ = DriverCap::kOff;
  std::map<std::string, Group> groups_;  // by directory
};

}  // namespace gpuslice
