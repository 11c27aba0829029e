// The real loop. Asio does the work, behind this header because it is slow to compile.
#pragma once

#include "agent/loop.h"

namespace gpuslice {

class AsioLoop final : public Loop {
 public:
  AsioLoop();
  ~AsioLoop() override;

  Moment now() const override { return Clock::now(); }
  Watch when_readable(int fd, Callback callback) override;
  Watch when_writable(int fd, Callback callback) override;
  Watch at(Moment moment, Callback callback) override;
  void post(Callback callback) override;
  void in_background(Callback work, Completion done) override;
  void stop() override;

  [[nodiscard]] Watch on_signal(int number, Callback callback);
  // An exception that escapes a callback is logged, and the loop goes on.
  void run();

 private:
  struct Context;
  std::unique_ptr<Context> context_;
};

}  // namespace gpuslice
