// The frame of a launching hook.
#pragma once

#include "quota/pace/pacer.h"
#include "quota/process.h"

namespace gpuslice::quota {

// The job, if its launches are paced now. Otherwise opens the gate until the terms change.
inline Process* paced_job() {
  Process* process = Process::running();
  if (process == nullptr) return nullptr;
  const std::uint32_t generation = source.view().head().generation;
  if (pace::applies(*process)) return process;
  launch_gate.unpaced = generation;
  return nullptr;
}

// It has the hook's own signature, so that the hook is a comparison and a jump.
template <auto& kReal, auto kDescribe, Twin kTwin, typename... Arguments>
[[gnu::noinline]] CUresult launch_paced(Arguments... arguments) {
  Process* process = paced_job();
  if (process == nullptr) return kReal.load()(arguments...);
  pace::Work work = kDescribe(arguments...);
  work.stream = spell_out(work.stream, kTwin);
  pace::PacedLaunch paced(*process, work);
  const CUresult result = kReal.load()(arguments...);
  paced.finish(result);
  return result;
}

// `kReal` is a REAL_ADDRESS, and `kDescribe` makes a pace::Work of the arguments.
template <auto& kReal, auto kDescribe, Twin kTwin = Twin::kLegacy, typename... Arguments>
[[gnu::always_inline]] inline CUresult launch(Arguments... arguments) {
  auto* target = kReal.load(std::memory_order_acquire);
  if (!launch_gate.is_open()) [[unlikely]]
    target = launch_paced<kReal, kDescribe, kTwin>;
  return target(arguments...);
}

}  // namespace gpuslice::quota
