// Calls that may never return, such as those into a hung driver, which nothing can interrupt.
#pragma once

#include <future>
#include <optional>
#include <system_error>
#include <thread>

#include "base/deadline.h"
#include "base/error.h"

namespace gpuslice {

// Runs a call on a thread of its own, which is left behind if nobody waits for it to end. So the
// call must own, or be outlived by, all that it uses.
template <typename Result>
class BackgroundCall {
 public:
  // Throws Error(kSystem) if no thread can be started.
  template <typename Call>
  explicit BackgroundCall(Call call) {
    std::packaged_task<Result()> task(std::move(call));
    result_ = task.get_future();
    try {
      std::thread(std::move(task)).detach();
    } catch (const std::system_error& error) {
      throw_errno("start", "a thread", error.code().value());
    }
  }

  // Nothing if the call is still running at the deadline, and then it may be asked again. Otherwise
  // gives the call's result or throws its exception, once.
  std::optional<Result> result(Deadline deadline) {
    if (result_.wait_for(deadline.left()) != std::future_status::ready) return std::nullopt;
    return result_.get();
  }

 private:
  std::future<Result> result_;
};

template <typename Call>
BackgroundCall(Call) -> BackgroundCall<std::invoke_result_t<Call>>;

}  // namespace gpuslice
