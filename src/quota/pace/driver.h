// What pacing asks of the real driver and of NVML.
#pragma once

#include "quota/gpu.h"
#include "quota/pace/meter.h"
#include "quota/pace/unpaced_programs.h"
#include "quota/real.h"

namespace gpuslice::quota::pace {

inline Nanos read_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}
inline Nanos monotonic_now() { return read_clock(CLOCK_MONOTONIC); }

// Says, once, that the driver would not `verb` an event.
void warn_unmeasured(const char* verb, CUresult error);

struct EventRecord {
  CUevent handle;
  CUcontext context;
};

// The first call relaxes the thread's capture mode, without which a query would break a capture on
// any thread. A green context may be current to only one thread, so an event's context is made
// current only to create it, or if the driver insists. Not thread-safe.
class DriverInstruments final : public Instruments {
 public:
  Nanos now() override { return monotonic_now(); }
  Event create(CUcontext context) override;
  void destroy(Event event) override;
  bool is_pending(Event event) override;
  std::optional<Nanos> elapsed(Event from, Event to) override;

  // Leaves the thread as it was found. It must end before another thread has a turn.
  struct Session {
    DriverInstruments& instruments;
    ~Session() {
      instruments.pop();
      instruments.relaxed_.reset();
    }
  };

 private:
  template <typename Call>
  CUresult ask(CUcontext context, Call call);
  bool enter(CUcontext context);
  void pop() {
    if (CUcontext popped = std::exchange(pushed_, nullptr)) REAL(cuCtxPopCurrent_v2)(&popped);
  }

  std::optional<RelaxedCapture> relaxed_;
  CUcontext pushed_ = nullptr;
};

// NVML's samples from the last `period`. Nothing if it has none to give, or if the job's own
// processes cannot all be told from the rest.
std::optional<Usage> sample_usage(const Gpu& gpu, Nanos period);

}  // namespace gpuslice::quota::pace
