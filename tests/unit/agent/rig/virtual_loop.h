// A loop whose clock moves only when nothing is left to do, so an hour passes in a moment and every
// run is the same. Descriptors are real. Background work runs on the caller's thread.
#pragma once

#include <map>

#include "agent/loop.h"

namespace gpuslice::rig {

class VirtualLoop final : public Loop {
 public:
  Moment now() const override { return now_; }
  Watch when_readable(int fd, Callback callback) override;
  Watch when_writable(int fd, Callback callback) override;
  Watch at(Moment moment, Callback callback) override;
  void post(Callback callback) override { post_in(0ms, std::move(callback)); }
  void in_background(Callback work, Completion done) override;
  void stop() override { is_stopped_ = true; }

  void post_in(Milliseconds delay, Callback callback);
  // For background work, which is over at once, to say how long it would have taken.
  void take_time(Milliseconds length) { time_taken_ += length; }

  // The next callback, with the clock moved to its time. If none is due by `limit`, the result is
  // empty and the clock stands there.
  Callback next(Moment limit);
  bool is_stopped() const { return is_stopped_; }
  // Drops all that is yet to happen, as the end of a process does.
  void clear();

  bool lacks_threads = false;
  bool lacks_watches = false;

 private:
  struct Timer {
    std::weak_ptr<Callback> callback;
    Watch own_watch;  // for one that cannot be called off
  };
  struct Descriptor {
    pollfd events;
    std::weak_ptr<Callback> callback;
  };

  Watch watch(pollfd events, Callback callback);
  void poll_descriptors();

  Moment now_ = Moment() + 24h;
  std::multimap<Moment, Timer> timers_;
  std::vector<Descriptor> descriptors_;
  Milliseconds time_taken_{};
  int callbacks_at_this_moment_ = 0;
  bool is_stopped_ = false;
};

}  // namespace gpuslice::rig
