// Launch pacing, as the hooks see it. docs/internals/pacer.md says how it works.
#pragma once

#include "quota/process.h"

namespace gpuslice::quota::pace {

class GpuPacer;
struct Sample;

// Announces a guarantee or a high priority ahead of the first launch, so that neighbours stop
// queueing far ahead.
void started(Process& process);

// Whether any launch needs a PacedLaunch. While the answer is no, launches may go straight to the
// driver: until the terms change, or until the pacer shuts `launch_gate` because of a neighbour.
bool applies(Process& process);

struct Work {
  CUstream stream;       // never null: CU_STREAM_LEGACY or CU_STREAM_PER_THREAD instead
  const void* handle;    // the CUfunction or CUgraphExec
  std::uint64_t blocks;  // 1 for a graph
};

// Lives around one launching call, on the calling thread, with no lock held.
class PacedLaunch {
 public:
  // Waits until the launch may go. A capturing stream is neither waited for nor touched.
  PacedLaunch(Process& process, const Work& work);
  PacedLaunch(const PacedLaunch&) = delete;

  // What the driver answered.
  void finish(CUresult result);

 private:
  CUstream stream_;
  GpuPacer* pacer_ = nullptr;
  Sample* sample_ = nullptr;
  CUresult recorded_ = CUDA_SUCCESS;
  bool needs_watcher_ = false;
};

// The program is about to record an event that has a time. If that begins a timing, waits now, so
// that the launches being timed need not.
void timed_event_ahead(Process& process, CUstream stream);
// The latest such event has turned out to be the end of a timing.
void timing_ended();

// The driver is about to be asked to destroy the context, and may yet refuse.
void context_ending(CUcontext context);

// The same for a GPU's primary context, which takes its green contexts' events with it.
void primary_context_ending(const Gpu& gpu);

// In the child of a fork, which has one thread and no Process. Async-signal-safe.
void forked();

}  // namespace gpuslice::quota::pace
