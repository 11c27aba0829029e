// The knobs of NVML. knobs.h has the form of an entry.
#pragma once

// clang-format off
#define SIM_NVML_KNOBS(X) \
  X(nvml_pids, "namespace|namespace_zero|host|one", "namespace", "the PIDs that a caller gets: see docs/reference/simulator.md") \
  X(pid_offset, "NUMBER", "0", "added to the host's PIDs, which every caller then gets") \
  X(nvml_entries, "process|context|pid|none", "process", "what a process list has an entry for") \
  X(nvml_figures, "true|zero|unavailable", "true", "the memory in an entry") \
  X(nvml_managed, "omitted|counted", "omitted", "whether an entry counts managed memory") \
  X(unlisted_memory, "SIZE", "8MiB", "what the driver takes, in nobody's name, while any memory is held") \
  X(nvml_list_time, "TIME", "0", "how long a process list takes; with call_costs=real, 4.5 ms at least") \
  X(nvml_reenters, "0|1", "1", "NVML calls some of its own exports through the loader") \
  X(nvml_accounting, "0|1", "0", "accounting mode is on") \
  X(utilization, "NUMBER", "0", "the least utilisation that NVML reports, in percent") \
  X(nvml_hangs, "0|1", "0", "NVML's calls about the GPU block") \
  X(nvml_compute_mode, "given|not_supported|no_permission", "given", "how NVML answers a question about the compute mode") \
  X(nvml_init_failures, "NUMBER", "0", "so many of the next nvmlInit calls fail") \
  X(nvml_long_records, "0|1", "0", "the _v3 process lists have 32-byte records, as in 535.43 to 535.86") \
  X(mps_nvml_clients, "mps_list|both_lists", "both_lists", "where NVML lists clients")
// clang-format on
