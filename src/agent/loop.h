// The agent's one thread of control, and its clock. Every callback runs on that thread, so the
// agent's state needs no locks. No callback may wait: what can be slow goes to the background.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "base/deadline.h"
#include "base/error.h"
#include "base/log.h"

namespace gpuslice {

// A callback is made only while its Watch exists. The callback itself may destroy it.
using Watch = std::shared_ptr<void>;
using Callback = std::function<void()>;
using Failure = std::optional<Error>;
using Completion = std::function<void(const Failure&)>;
using Moment = Clock::time_point;

// Calls `work`, and returns what it threw.
template <typename Work>
Failure failure_of(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Error(Code::kSystem, error.what());
  }
}

inline void log_failure(const Failure& failure) {
  if (failure) log("error: {}", failure->what());
}

class Loop {
 public:
  virtual ~Loop() = default;

  virtual Moment now() const = 0;
  Moment in(Milliseconds delay) const {
    return now() + std::min<Milliseconds>(delay, std::chrono::years(100));
  }
  Milliseconds since(Moment then) const { return std::chrono::ceil<Milliseconds>(now() - then); }
  bool has_reached(Moment moment) const { return now() >= moment; }

  // These repeat, and may call back when the descriptor is not ready after all. A descriptor has
  // one Watch at a time, which must go before it is closed. They throw in a shortage.
  [[nodiscard]] virtual Watch when_readable(int fd, Callback callback) = 0;
  [[nodiscard]] virtual Watch when_writable(int fd, Callback callback) = 0;

  [[nodiscard]] virtual Watch at(Moment moment, Callback callback) = 0;
  [[nodiscard]] Watch after(Milliseconds delay, Callback callback) {
    return at(in(delay), std::move(callback));
  }
  virtual void post(Callback callback) = 0;  // from any thread

  // Runs `work` on a thread of its own, where it must touch nothing that the loop does. `done`
  // always follows, later and on the loop, with what it threw or why it could not be started.
  virtual void in_background(Callback work, Completion done) = 0;

  virtual void stop() = 0;
};

}  // namespace gpuslice
