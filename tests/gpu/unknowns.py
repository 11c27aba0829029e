"""What NVIDIA leaves undocumented: each question, and the test that answers it or why none can."""

UNKNOWNS = {
    "context_size": (
        "How many bytes does a bare context take?",
        "test_what_a_context_takes",
    ),
    "pids_in_a_namespace": (
        "Which PIDs and figures does NVML give a caller in a PID namespace, with this module?",
        "test_what_nvml_lists_in_a_pid_namespace",
    ),
    "elapsed_time_cost": (
        "How many nanoseconds does cuEventElapsedTime take?",
        "test_what_calls_cost",
    ),
    "event_cost_on_the_gpu": (
        "By how many nanoseconds does an event between two kernels delay the second?",
        "test_what_events_cost_the_gpu",
    ),
    "time_slice": (
        "For how many nanoseconds does one busy context run before another?",
        "test_how_contexts_take_turns",
    ),
    "context_switch": (
        "How many nanoseconds does a switch between contexts take?",
        "test_how_contexts_take_turns",
    ),
    "private_launches": (
        "Does cuBLAS, cuDNN or cuFFT launch by a way that a preloaded library cannot see?",
        "test_nvidias_libraries_are_paced",
    ),
    "mps_drops_callers": (
        "How does the MPS control program end while another is connected?",
        "test_what_a_second_caller_gets",
    ),
    "mps_server_start": (
        "How many seconds does an MPS server take to start?",
        "test_what_the_daemon_says",
    ),
    "mps_client_listed": (
        "Does a client enter NVML's MPS list at cuInit, or at its first context?",
        "test_what_the_daemon_says",
    ),
    "mps_variables_read": (
        "When does the driver read MPS's thread percentage and memory limit?",
        "test_when_the_limits_are_read",
    ),
    "checkpoint_times": (
        "How many seconds do a checkpoint and a restore take, by size?",
        "test_a_process_suspends_itself",
    ),
    "checkpoint_lock_timeout": (
        "What does cuCheckpointProcessLock return when it times out?",
        "test_a_lock_that_times_out",
    ),
    "checkpoint_permission": (
        "Who may lock another process?",
        "test_who_may_lock_another_process",
    ),
    "checkpoint_under_mps": (
        "Can an MPS client be locked for a checkpoint?",
        "test_locking_an_mps_client",
    ),
    "checkpoint_restore_without_room": (
        "Can a restore that found too little memory be repeated?",
        "not tried: it would have to fill the GPU",
    ),
}
