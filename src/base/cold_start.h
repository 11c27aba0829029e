#pragma once

#include "base/deadline.h"

namespace gpuslice {

// How long any step may take that can be the one to wake the GPUs: NVML's first calls, cuInit, a
// first context, or the start of an MPS server. With no persistence daemon, 30 s has been reported.
inline constexpr Milliseconds kColdStart = 60s;

}  // namespace gpuslice
