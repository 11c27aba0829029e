#pragma once

#include <sys/types.h>

#include <memory>

namespace gpuslice::rig {

// A real process that does nothing, for the agent to watch and to signal. It shares the test's
// memory and descriptors, so it costs about as much as a thread, and keeps no file open.
class Child {
 public:
  Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { kill(); }

  pid_t pid() const { return pid_; }
  bool is_alive();
  void kill();  // It is gone when this returns.

 private:
  std::unique_ptr<char[]> stack_;
  pid_t pid_;
  bool is_reaped_ = false;
};

}  // namespace gpuslice::rig
