// What the pacer asks of drivers that are stricter than the simulator.
#include "quota/pace/driver.h"

#include <gtest/gtest.h>

namespace gpuslice::quota::pace {
namespace {

class Driver : public testing::Test {
 protected:
  static inline bool needs_context = false;
  static inline int depth = 0;  // of the thread's stack of contexts

  static CUresult answer(CUresult usual) {
    return needs_context && depth == 0 ? CUDA_ERROR_INVALID_CONTEXT : usual;
  }

  Driver() {
    REAL_ADDRESS(cuThreadExchangeStreamCaptureMode) = [](auto*) { return CUDA_SUCCESS; };
    REAL_ADDRESS(cuCtxPushCurrent_v2) = [](CUcontext) {
      ++depth;
      return CUDA_SUCCESS;
    };
    REAL_ADDRESS(cuCtxPopCurrent_v2) = [](CUcontext*) {
      --depth;
      return CUDA_SUCCESS;
    };
    REAL_ADDRESS(cuEventQuery) = [](CUevent) { return answer(CUDA_ERROR_NOT_READY); };
    REAL_ADDRESS(cuEventElapsedTime) = [](float* milliseconds, CUevent, CUevent) {
      *milliseconds = 2;
      return answer(CUDA_SUCCESS);
    };
  }

  DriverInstruments instruments_;
  EventRecord event_{nullptr, reinterpret_cast<CUcontext>(this)};
};

TEST_F(Driver, WatchingAnEventDoesNotMakeItsContextCurrent) {
  needs_context = false;
  EXPECT_TRUE(instruments_.is_pending(&event_));
  EXPECT_EQ(instruments_.elapsed(&event_, &event_), 2 * kMillisecond);
  EXPECT_EQ(depth, 0);
}

TEST_F(Driver, OneThatInsistsOnAContextHasItUntilTheThreadIsRestored) {
  needs_context = true;
  EXPECT_TRUE(instruments_.is_pending(&event_));
  EXPECT_EQ(instruments_.elapsed(&event_, &event_), 2 * kMillisecond);
  EXPECT_EQ(depth, 1);
  { const DriverInstruments::Session ending{instruments_}; }
  EXPECT_EQ(depth, 0);
}

}  // namespace
}  // namespace gpuslice::quota::pace
