// The knobs of NVML. knobs.h has the form of an entry.
#pragma once

// clang-format off
#define SIM_NVML_KNOBS(X) \
  X(pid_offset, "NUMBER", "0", "added to the PIDs that NVML lists") \
  X(utilization, "NUMBER", "0", "the least utilisation that NVML reports, in percent") \
  X(nvml_hangs, "0|1", "0", "NVML's calls about the GPU block") \
  X(nvml_init_failures, "NUMBER", "0", "so many of the next nvmlInit calls fail") \
  X(nvml_long_records, "0|1", "0", "the _v3 process lists have 32-byte records, as in 535.43 to 535.86") \
  X(mps_nvml_clients, "mps_list|both_lists", "mps_list", "where NVML lists clients")
// clang-format on
