// The knobs of MPS. knobs.h has the form of an entry.
#pragma once

// clang-format off
#define SIM_MPS_KNOBS(X) \
  X(mps_server_memory, "SIZE", "32MiB", "what a server costs on each of its GPUs") \
  X(mps_max_clients, "NUMBER", "60", "client contexts on a GPU") \
  X(mps_server_time, "TIME", "0", "how long a server takes to start") \
  X(mps_starting_server, "blocks|listed", "blocks", "meanwhile its daemon answers nothing, or says nothing of it but its PID") \
  X(mps_command_time, "TIME", "1ms", "how long a command keeps the daemon from other front ends") \
  X(mps_absent, "0|1", "0", "at launch: the machine has no MPS programs") \
  X(mps_start_fails, "0|1", "0", "the daemon exits 1 as it starts") \
  X(mps_socket_delay, "TIME", "0", "the sockets appear this long after -d has returned") \
  X(mps_server_crashes, "0|1", "0", "every new server exits 1") \
  X(mps_daemon_hangs, "0|1", "0", "the daemon accepts connections and never replies") \
  X(mps_client_hangs, "0|1", "0", "commands are answered, but CUDA clients are not") \
  X(mps_fault, "0|1", "0", "setting it raises a fatal GPU fault in the GPU's MPS clients") \
  X(mps_kill_wedges, "0|1", "0", "a client that dies with work in flight wedges its server") \
  X(mps_terminate_hangs, "0|1", "0", "terminate_client wedges the daemon for good") \
  X(mps_quit_hangs, "0|1", "0", "quit never finishes, even with -t") \
  X(mps_fallback, "0|1", "0", "clients run without MPS although the daemon answers") \
  X(mps_error_stream, "stderr|stdout", "stderr", "where the control program says that it found no daemon, or was dropped") \
  X(mps_drop, "mixed|loud|quiet_success|quiet_failure", "mixed", "how a second front end ends: with a message, or without and with status 0 or 1") \
  X(mps_error_status, "NUMBER", "1", "the exit status of a second daemon, or of a front end that says it was dropped") \
  X(mps_lock, "fcntl|flock", "fcntl", "how the daemon holds control_lock") \
  X(mps_privileged, "changes|all|none", "changes", "which commands only the daemon's owner may send; before 12040, setters are not changes") \
  X(mps_orphan, "stays|exits", "stays", "what a server does when its daemon is killed") \
  X(mps_server_death, "error|hang", "error", "what the clients of a dead server get") \
  X(mps_other_user, "queued|refused", "queued", "a client of another user than the server's") \
  X(mps_argv, "ignored|run", "ignored", "a command given as arguments") \
  X(mps_unknown_command, "quoted|named|silent|invalid", "quoted", "the reply to an unknown command") \
  X(mps_unknown_server, "pid|zero|bare", "pid", "the form of \"Server PID not found\"") \
  X(mps_no_servers, "empty|not_found", "empty", "get_server_list when there is none") \
  X(mps_status, "bare|labelled|unknown", "bare", "the reply to get_server_status") \
  X(mps_wedged_status, "FAULT|ACTIVE", "FAULT", "the state that a wedged server claims") \
  X(mps_acknowledge, "silent|echo", "silent", "the reply to start_server, shutdown_server and setters") \
  X(mps_client_list, "lines|spaces", "lines", "what separates PIDs in get_client_list") \
  X(mps_percentage, "decimal|integer", "decimal", "the form of a server's thread percentage") \
  X(mps_limit, "lossy|megabytes|bytes", "lossy", "the form of a memory limit that is read back") \
  X(mps_unset_limit, "empty|zero", "empty", "the form of a memory limit that was never set") \
  X(mps_ps, "plain|attributes|terse", "plain", "ps with another column, or no padding and no idle header") \
  X(mps_uuid_limits, "work|ignored", "work", "memory limits that commands key by UUID") \
  X(mps_unseen_limit, "lifts_all|ignored", "lifts_all", "a client's limit for a GPU that it cannot see") \
  X(mps_attribute, "present|absent", "present", "device attribute 133, MPS_ENABLED")
// clang-format on
