// Calls that have reached a checkpointed driver without passing the gate.
//
// NVIDIA's own libraries get private functions from cuGetExportTable, and a program can have an
// address by ways that no preloaded library sees. A thread that makes such a call sleeps in the
// driver, so it is known by a return address into the driver near the top of its stack. Old words
// on a stack can look the same, which at worst wakes the job for nothing.
#pragma once

#include <cstdint>

#include "quota/pace/units.h"
#include "quota/runtime.h"

namespace gpuslice::quota::mover {

// For one thread.
class Strays {
 public:
  // Once, before the rest. It takes the loader's lock.
  static void find_driver();

  // Before the lock, which is the first thing that can hold a call. Threads that sleep then are no
  // strays for as long as they sleep in the same place.
  void take_stock();
  // Looks about once a second, however often it is asked.
  bool has_one();

 private:
  Buffer<std::uintptr_t> sleepers_;  // their stack pointers
  pace::Nanos looked_at_ = 0;
};

}  // namespace gpuslice::quota::mover
