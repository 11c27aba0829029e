#pragma once

#include "agent/loop.h"
#include "base/process.h"

namespace gpuslice {

// Calls back once, when a process ends. Where the kernel gives no such event, as before Linux 5.3
// or in a shortage, it is for the agent's regular round to notice.
class ExitWatch {
 public:
  ExitWatch(Loop& loop, const Process& process, const Callback& on_exit) : process_(process) {
    failure_of([&] {
      Fd handle = process.watch();
      if (!handle) return process.alive() ? void() : loop.post(on_exit);
      watch_ = loop.when_readable(handle.get(), [this, on_exit] {
        if (!has_ended()) return;  // a false alarm
        watch_.reset();
        on_exit();
      });
      handle_ = std::move(handle);
    });
  }
  ExitWatch(const ExitWatch&) = delete;
  ExitWatch& operator=(const ExitWatch&) = delete;

  // With a handle this takes no descriptor, so a job's end can relieve a shortage of them.
  // It asks the kernel, since a call that was made after the end can reach the loop before it.
  bool has_ended() const {
    return handle_ ? Deadline(0ms).wait_for(handle_.get(), POLLIN) : !process_.alive();
  }
  std::optional<int> exit_status() const { return process_.exit_status(handle_); }

 private:
  Process process_;
  Fd handle_;
  Watch watch_;
};

}  // namespace gpuslice
