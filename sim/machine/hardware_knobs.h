// The knobs of MIG, unified memory and the driver's cap. knobs.h has the form of an entry.
#pragma once

// clang-format off
#define SIM_HARDWARE_KNOBS(X) \
  X(mig, "LAYOUT", "unsupported", "off, none, or instances such as 40GiB+20GiB+10GiB: see docs/reference/simulator.md") \
  X(mig_visibility, "each|one", "each", "whether a process sees an instance of each GPU instance, or one and no other GPU, as before r570") \
  X(mig_old_uuid, "parent|instance", "parent", "whose UUID the first version of cuDeviceGetUuid gives") \
  X(mig_parent_queries, "privileged|denied", "privileged", "who may ask NVML for a parent's memory and processes") \
  X(mig_other_queries, "refused|parent", "refused", "how an instance's handle answers NVML's questions about the board") \
  X(mig_lists, "compute_instance|gpu_instance", "compute_instance", "whose processes an instance's lists have") \
  X(mig_xids, "parent|instance", "parent", "whether an Xid event has the IDs of the GPU's first instance") \
  X(unified, "no|integrated|numa", "no", "integrated: NVML has no memory figures (GB10); numa: freed memory stays counted (GH200)") \
  X(stale_memory, "SIZE", "1TiB", "with unified memory, the most that stays counted after it is freed, as stale pages or page cache") \
  X(cgroup_backend, "dmem|misc|none", "dmem", "how a driver_version from 13040 keeps a cgroup's cap") \
  X(cgroup_uncapped, "not_supported|not_found", "not_supported", "what NVML says of a cgroup with no cap, under misc") \
  X(cgroup_mps_server, "free|charged", "free", "whether an MPS server's own memory counts against a client's cgroup") \
  X(cgroup_cap_time, "TIME", "0", "how long setting or clearing a cgroup's cap takes") \
  X(cgroup_caps_lost, "0|1", "0", "setting a cgroup's cap succeeds and does nothing")
// clang-format on
