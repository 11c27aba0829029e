// What one process has in flight on one GPU: forecast from prices, and corrected by samples.
//
// About once a millisecond on each stream, a launch is a *sample* and lies between two events. The
// launches since the previous sample are its *stretch*. Events' times are put on the host's clock,
// so that streams and processes can be compared. Not thread-safe. Nothing here waits for the GPU.
#pragma once

#include "quota/pace/prices.h"

struct CUctx_st;

namespace gpuslice::quota::pace {

using ContextHandle = CUctx_st*;
using Event = struct EventRecord*;

// The host's clock and the driver's events.
class Instruments {
 public:
  virtual Nanos now() = 0;
  virtual Event create(ContextHandle context) = 0;  // null if it fails
  virtual void destroy(Event event) = 0;
  // An event whose context has faulted is not pending, and has no time.
  virtual bool is_pending(Event event) = 0;
  virtual std::optional<Nanos> elapsed(Event from, Event to) = 0;

 protected:
  ~Instruments() = default;
};

struct Stream {
  ContextHandle context;
  std::uintptr_t handle;
  bool operator==(const Stream&) const = default;
};

// On what footing a launch went. The meter only carries it.
enum class Standing { kInTurn, kVisiting, kBorrowing };

// Launches that follow each other on one stream.
struct Stretch {
  Nanos price;
  Nanos advance;      // less, where other streams were forecast to keep the GPU busy anyway
  Standing standing;  // of its last launch
  Nanos began;        // when its first launch was made
  bool ran_dry;       // by the forecast, the stream had to wait for the host
};

// The meter's view of a stream.
struct Lane {
  Stream stream;
  Nanos free_at;  // the forecast of when all that is queued will have run
  Nanos launched_at;
  KernelKey unmeasured;  // its latest launch, unless that was a sample
  Nanos finished_at;     // its latest sample
  Nanos total;           // the price of all its launches
  Nanos until_sample;
  Stretch stretch;
  int samples;        // in flight
  int new_kernels;    // of those, the ones that have no price
  Nanos overdue;      // how far the first is beyond any time that it could need
  KernelKey slowest;  // its kernel; 0 if the last poll found no sample pending
};

struct Sample {
  // The caller records `start` before the launch and `end` after it, and notes when each of the
  // three calls returned.
  Event start, end;
  Nanos started_call, launched_at, closed_at;
  bool is_committed;  // they are the meter's from then on

  ContextHandle context;
  Lane* lane;
  KernelKey kernel;
  Stretch before, own;  // the launches since the last sample, and this one
  Nanos lane_total;     // with this launch
  Nanos not_before;     // it is known not to have started before this
  Nanos first_since;    // 0 until it is seen to be first in its lane
  Nanos began;          // 0 until it is seen to have started
  Nanos reported_to;
  Nanos charged, excused;  // for the Cashier's use
  bool is_new;
  bool slow_call;  // its events also span a long call, such as one that loaded the kernel
  bool was_overdue;
  bool stalled;  // it was in flight when a kernel was overdue
};

// An unmeasured launch ran, but the driver refused one of its events, so its price stands.
enum class Outcome { kMeasured, kUnmeasured, kNotRun };

class Cashier;

class Meter {
 public:
  static constexpr int kCapacity = 256;

  Meter(Instruments& instruments, Prices& prices, Cashier& cashier, std::uint64_t seed);

  // Valid until the next call, or for as long as it has a sample in flight.
  Lane& lane_of(Stream stream, Nanos now);
  // Notes a launch, and forecasts how much longer it keeps the GPU busy. Also gives an open sample
  // if it is to be one, unless the meter is full or the driver has no events to give.
  std::pair<Nanos, Sample*> add(Lane& lane, const Price& price, Standing standing, Nanos now);
  void close(Sample& sample, Outcome outcome);

  // Launches are going straight to the driver, and later ones may queue behind them.
  void note_unpaced() { has_unpaced_ = true; }
  // `crowd` other processes may be stretching this one's kernels.
  void poll(int crowd);
  // Gives up the events and samples of a context, or of all. Call it while they still exist.
  void forget(std::optional<ContextHandle> context);

  // When the GPU will have nothing more to do for this process, or when it last had. A stream that
  // is blocked, as behind a host function, does not count.
  Nanos drains_at() const { return drains_at_; }
  // How far the slowest running sample is overdue, and its usual time; zeros if none is overdue.
  Nanos overdue() const { return slowest_.first; }
  Nanos usual() const { return slowest_.second; }
  bool has_samples() const { return in_flight_ != 0; }
  bool is_full() const { return in_flight_ == kCapacity; }
  // Marks what is now in flight, and says whether any marked sample still is.
  void mark_stalled() {
    for (Sample* sample : std::span(order_).first(in_flight_)) sample->stalled = true;
  }
  bool has_stalled() const { return in_flight_ != 0 && order_.front()->stalled; }

 private:
  // A finished event whose time on the host's clock is known.
  struct Anchor {
    ContextHandle context;
    Event event;
    Nanos time;
  };

  Sample* equip(ContextHandle context);
  void strip(Sample& sample) {
    for (Event event : {sample.start, sample.end}) {
      if (event != nullptr) instruments_.destroy(event);
    }
    sample = {};
  }
  void watch(Sample& sample, int crowd, Nanos now);
  void begin(Sample& sample, Nanos start);
  void finish(Sample& sample);
  Nanos start_time(const Sample& sample, Nanos latest);
  Anchor& anchor_of(ContextHandle context);
  template <typename Predicate>
  void retire_if(Predicate retires);

  Instruments& instruments_;
  Prices& prices_;
  Cashier& cashier_;
  std::array<Lane, kCapacity + 1> lanes_{};
  std::size_t lane_count_ = 0;
  std::array<Sample, kCapacity> samples_{};
  // Those in flight, oldest first; then the spare ones, which keep their events.
  std::array<Sample*, kCapacity> order_{};
  int in_flight_ = 0;
  std::array<Anchor, 8> anchors_{};
  std::size_t anchors_made_ = 0;
  Nanos drains_at_ = 0;
  std::pair<Nanos, Nanos> slowest_{};
  bool has_unpaced_ = false;  // until a sample has finished
  std::uint64_t random_;
};

}  // namespace gpuslice::quota::pace
