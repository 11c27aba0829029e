// The knobs of the GPUs and their driver. knobs.h has the form of an entry.
#pragma once

// clang-format off
#define SIM_GPU_KNOBS(X) \
  X(reserved_memory, "SIZE", "256MiB", "what the driver keeps for itself") \
  X(context_memory, "SIZE", "300MiB", "what each context costs") \
  X(module_memory, "SIZE", "0", "what each module costs, and a library in each context that uses it") \
  X(launch_memory, "SIZE", "0", "what a function's first launch costs") \
  X(graph_exec_memory, "SIZE", "0", "what each instantiated graph costs") \
  X(call_costs, "none|real", "none", "whether calls take the host as long as a real driver's do") \
  X(wake_time, "TIME", "0", "how long cuInit waits for a GPU that no other process has open") \
  X(context_time, "TIME", "0", "how long a context takes to make") \
  X(alloc_time, "TIME", "0", "how long cuMemAlloc takes") \
  X(exit_delay, "TIME", "50ms", "how long a dead process's memory stays held") \
  X(kernel_time, "TIME", "0", "the length of a kernel that the simulator does not know") \
  X(time_slice, "TIME", "2ms", "the length of a turn on the GPU") \
  X(sm_count, "NUMBER", "108", "multiprocessors") \
  X(capability, "NUMBER", "80", "the compute capability, where 61 is 6.1") \
  X(uuid_seed, "NUMBER", "0", "gives a machine other UUIDs") \
  X(cuda_order, "pci|reversed|rotated", "pci", "CUDA's order, unless CUDA_DEVICE_ORDER=PCI_BUS_ID") \
  X(minor_order, "pci|reversed|rotated", "pci", "the order of the minor numbers") \
  X(compute_mode, "default|exclusive_thread|prohibited|exclusive_process", "default", "as NVML sets it") \
  X(driver_version, "NUMBER", "13020", "below 11020 at launch, the driver exports no async allocation") \
  X(gpu_lost, "0|1", "0", "the GPU has fallen off the bus") \
  X(xid, "NUMBER", "0", "setting it raises that Xid event") \
  X(pool_query_failures, "NUMBER", "0", "so many of the next cuMemPoolGetAttribute calls fail") \
  X(checkpoint_time, "TIME", "0", "how long a checkpoint takes") \
  X(restore_time, "TIME", "0", "how long a restore takes") \
  X(checkpoint_linger, "TIME", "0", "how long a checkpointed process's memory stays held") \
  X(checkpoint_lock_awaits, "work|calls", "work", "what a lock waits for; a checkpoint waits for the rest") \
  X(checkpoint_lock_timeout, "NUMBER", "600", "the CUresult of a lock that times out") \
  X(checkpoint_permission, "root|same_user|anybody", "root", "who may lock another process") \
  X(checkpoint_under_mps, "0|1", "0", "an MPS client can be locked") \
  X(checkpoint_failures, "NUMBER", "0", "so many of the next checkpoints fail") \
  X(restore_failures, "NUMBER", "0", "so many of the next restores find too little memory") \
  X(restore_is_repeatable, "0|1", "0", "a restore that has failed can be tried again") \
  X(restore_loses_contents, "0|1", "0", "memory reads as zeros after a process restores itself")
// clang-format on
