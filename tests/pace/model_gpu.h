// A GPU on a virtual clock: busy contexts take turns in slices, and the streams of one context run
// side by side. It knows what each context really received, which is the tests' oracle.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "quota/pace/units.h"

namespace gpuslice::quota::pace::model {

// The host's costs are those of the simulator's call_costs=real, as is a GPU that costs nothing.
struct Costs {
  Nanos launch = 3500;
  Nanos record = 2500;
  Nanos query = 1000;  // or an elapsed time
  Nanos system_call = 1000;
  Nanos latency = 0;  // from a call to the GPU's hearing of it
  Nanos event = 1;    // on the GPU
  Nanos context_switch = 0;
  Nanos slice = 2 * kMillisecond;
};

// The nth kernel of each member spins until the nth kernels of all have started.
struct Collective {
  std::vector<int> started;
};

using Stamp = std::shared_ptr<std::optional<Nanos>>;

struct Operation {
  Nanos ready_at = 0;
  Stamp awaited;  // it cannot start until this has happened
  Stamp event;    // if null, this is a kernel
  Nanos left = 0;
  Collective* collective = nullptr;
  int member = 0;
  int round = 0;

  bool spins() const { return collective && std::ranges::min(collective->started) < round; }
  bool can_run(Nanos now) const { return ready_at <= now && (!awaited || *awaited); }
};

struct GpuContext {
  std::vector<std::deque<Operation>> streams;
  std::deque<Operation> blocked;  // in streams that never move
  Nanos received = 0;
  int finished = 0;

  bool is_busy() const {
    return std::ranges::any_of(streams, [](const auto& stream) { return !stream.empty(); });
  }
};

class Gpu {
 public:
  explicit Gpu(Costs costs) : costs_(costs) {}

  GpuContext& add_context(int streams) {
    contexts_.emplace_back().streams.resize(streams);
    return contexts_.back();
  }

  // Chooses what runs, and returns how long nothing more will change.
  Nanos settle(Nanos now) {
    running_.clear();
    Nanos quiet = kNever;
    for (const GpuContext& context : contexts_) {
      for (const auto& stream : context.streams) {
        if (!stream.empty() && stream.front().ready_at > now)
          quiet = std::min(quiet, stream.front().ready_at - now);
      }
    }
    if (switched_at_ <= now && !choose_context(now)) return quiet;
    if (switched_at_ > now) return switched_at_ - now;
    for (auto& stream : contexts_[current_].streams) {
      if (stream.empty() || !stream.front().can_run(now)) continue;
      const Operation& work = running_.emplace_back(&stream)->front();
      if (work.collective) work.collective->started[work.member] = work.round;
      quiet = std::min(quiet, work.spins() ? kSpinCheck : work.left);
    }
    return std::min(quiet, slice_left_);
  }

  // `time` is at most what `settle` returned, and ends at `end`.
  void run_for(Nanos time, Nanos end) {
    if (running_.empty()) return;
    GpuContext& context = contexts_[current_];
    slice_left_ -= time;
    bool ran_kernel = false;
    for (std::deque<Operation>* stream : running_) {
      Operation& work = stream->front();
      ran_kernel |= !work.event;
      if (!work.spins()) work.left -= time;
      if (work.left > 0) continue;
      if (work.event) *work.event = end;
      if (!work.event) ++context.finished;
      stream->pop_front();
    }
    if (ran_kernel) context.received += time;
  }

 private:
  static constexpr Nanos kSpinCheck = 50 * kMicrosecond;

  bool choose_context(Nanos now) {
    const auto has_work = [&](std::size_t index) {
      return std::ranges::any_of(contexts_[index].streams, [&](const auto& stream) {
        return !stream.empty() && stream.front().can_run(now);
      });
    };
    if (slice_left_ > 0 && has_work(current_)) return true;
    for (std::size_t step = 1; step <= contexts_.size(); ++step) {
      const std::size_t next = (current_ + step) % contexts_.size();
      if (!has_work(next)) continue;
      if (next != current_) switched_at_ = now + costs_.context_switch;
      current_ = next;
      slice_left_ = costs_.slice;
      return true;
    }
    return false;
  }

  Costs costs_;
  std::deque<GpuContext> contexts_;
  std::vector<std::deque<Operation>*> running_;
  std::size_t current_ = 0;
  Nanos slice_left_ = 0;
  Nanos switched_at_ = 0;
};

}  // namespace gpuslice::quota::pace::model
