// The events with which a program times its launches. Autotuners choose kernels by those times, so
// the pacer takes its rests outside them where it can.

#include <array>

#include "quota/hooks/launch.h"
#include "quota/pace/units.h"

using namespace gpuslice::quota;

namespace {

constexpr unsigned kDisableTiming = 0x2;

// By a hash of the handle. A collision only moves a rest.
std::atomic<bool>& is_timed(CUevent event) {
  static constinit std::array<std::atomic<bool>, 1 << 16> flags{};
  return flags[pace::mix(0, key_of(event)) % flags.size()];
}

constinit std::atomic<CUevent> last_recorded = nullptr;

void before_record(CUevent event, CUstream stream, Twin twin) {
  if (launch_gate.is_open() || !is_timed(event).load(std::memory_order_relaxed)) return;
  last_recorded.store(event, std::memory_order_relaxed);
  if (Process* process = paced_job()) pace::timed_event_ahead(*process, spell_out(stream, twin));
}

// The pacer takes timed events in pairs, so after a stray one it would take every end for a start.
// Reading a time shows which event was an end.
void before_reading(CUevent end) {
  if (last_recorded.load(std::memory_order_relaxed) == end) pace::timing_ended();
}

}  // namespace

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  const CUresult result = REAL(cuEventCreate)(event, flags);
  if (result == CUDA_SUCCESS) {
    is_timed(*event).store((flags & kDisableTiming) == 0, std::memory_order_relaxed);
  }
  return result;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  before_record(event, stream, Twin::kLegacy);
  return REAL(cuEventRecord)(event, stream);
}

CUresult cuEventRecord_ptsz(CUevent event, CUstream stream) {
  before_record(event, stream, Twin::kPerThread);
  return REAL(cuEventRecord_ptsz)(event, stream);
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  before_record(event, stream, Twin::kLegacy);
  return REAL(cuEventRecordWithFlags)(event, stream, flags);
}

CUresult cuEventRecordWithFlags_ptsz(CUevent event, CUstream stream, unsigned flags) {
  before_record(event, stream, Twin::kPerThread);
  return REAL(cuEventRecordWithFlags_ptsz)(event, stream, flags);
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  before_reading(end);
  return REAL(cuEventElapsedTime)(milliseconds, start, end);
}

CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  before_reading(end);
  return REAL(cuEventElapsedTime_v2)(milliseconds, start, end);
}
