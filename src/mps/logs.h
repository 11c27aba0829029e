// MPS's own logs. Their wording changes between drivers, so they explain a failure or bring it
// forward, and are the only sign of one where the driver has no other.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

namespace gpuslice::mps {

class Directory;

struct LogPosition {
  std::int64_t control = 0;
  std::int64_t server = 0;
  bool operator==(const LogPosition&) const = default;
};

struct LogReport {
  int failed_servers = 0;  // how many exited with an error, or were killed
  std::string trouble;     // the latest of the most telling lines, safe to print; empty if none
  std::string last_line;   // of the daemon's log, leaving out its record of commands
  bool gpu_fault = false;  // A server has met a fatal GPU error.
  pid_t ready_server = 0;  // the last that came up
  // What the daemon that is logging now has been told, by anybody.
  bool told_to_set = false;    // to change a setting
  bool told_to_leave = false;  // to quit, or to shut its server down; and it did not refuse
  LogPosition end;

  bool crash_loop() const { return failed_servers >= 3; }
};

// Reads the last 256 KiB of each log at most.
LogReport read_logs(const Directory& directory, LogPosition since);
void trim_logs(const Directory& directory);

}  // namespace gpuslice::mps
