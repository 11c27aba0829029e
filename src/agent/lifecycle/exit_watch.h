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
        if (!Deadline(0ms).wait_for(handle_.get(), POLLIN)) return;  // a false alarm
        has_fired_ = true;
        watch_.reset();
        on_exit();
      });
      handle_ = std::move(handle);
    });
  }
  ExitWatch(const ExitWatch&) = delete;
  ExitWatch& operator=(const ExitWatch&) = delete;

  // With a handle this takes no descriptor, so a job's end can relieve a shortage of them.
  bool has_ended() const { return handle_ ? has_fired_ : !process_.alive(); }

 private:
  Process process_;
  Fd handle_;
  Watch watch_;
  bool has_fired_ = false;
};

}  // namespace gpuslice
