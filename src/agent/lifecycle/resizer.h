// Changes to the sizes of running slices, from the asking until they are in force or refused.
#pragma once

#include "agent/admit/limits.h"
#include "agent/lifecycle/running_slices.h"
#include "policy/growth.h"

namespace gpuslice {

class Resizer {
 public:
  struct Order {
    SliceId slice = 0;
    Change change;
    std::function<bool()> is_wanted;
    // The notes say what took effect.
    std::function<void(const Failure&, const std::vector<std::string>& notes)> done;
  };

  Resizer(Loop& loop, RunningSlices& slices, const Limits& limits, Callback wake);

  void submit(Order order);
  // Orders wait for a round that begins after they came, so as to be judged on fresh figures.
  void begin_round() { due_.splice(due_.end(), arrivals_); }
  // The states must be as a pass over the requests has left them, with what is kept for those.
  void pass(std::span<const GpuState> gpu_states);
  void refuse_all(const Error& error);

 private:
  struct Pending {
    Order order;
    Moment give_up_at;
  };

  std::optional<std::vector<std::string>> try_one(const Pending& pending,
                                                  std::span<const GpuState> gpu_states);

  Loop& loop_;
  RunningSlices& slices_;
  const Limits& limits_;
  Callback wake_;
  std::list<Pending> arrivals_;
  std::list<Pending> due_;
  Watch retry_;
};

}  // namespace gpuslice
