// The slow things that the agent does to an MPS daemon. Each blocks, so it runs in the background
// on a copy of the daemon's state, and throws an Error that quotes MPS's log.
#pragma once

#include "mps/daemon.h"
#include "nvidia/nvml.h"
#include "protocol/records.h"

namespace gpuslice {

std::string record_path_in(const std::string& directory, const protocol::DaemonRecord& record);

struct ManagedDaemon {
  mps::Daemon daemon;
  std::vector<nvidia::Gpu> gpus;  // in the record's order; with no handle if it was not found
  std::string records_directory;
  protocol::DaemonRecord record;
  mps::LogPosition logs_read;
  // What the last check found.
  std::string unasked;         // why no question could be put to the daemon, if none could
  std::string logged_trouble;  // It may come just before the fault shows.
  bool had_gpu_fault = false;  // The server has got over it, but its clients then had not.
  // It goes on serving the clients that it has, but a new one could not attach, or would not get
  // what it was granted. Give it no new job, and do not hold it against it that it turns them away.
  // `unasked` says why. It never changes back.
  bool unreachable = false;
  bool is_vetted = false;  // Nothing that it was told before `logs_read` is still in force.

  // Starts the daemon and a server. `with_client` also proves them with a real client.
  void bring_up(bool with_client);
  // Has a real client make a context through it, unless it turns out to be unreachable.
  void prove();
  // Stops it, puts the compute mode back, and removes the record. If some GPU's mode cannot be put
  // back, it throws, and the record is left with only such GPUs: go on from that record alone.
  void tear_down();
  // Throws unless the daemon answers and its server is well. Costs the GPU nothing. One that cannot
  // be asked is judged by its processes and its log. Error(kSystem) says nothing about the daemon.
  // Limits that somebody has set in it are taken off.
  void check();
  // Writes the record, and makes its directory again if that has gone. It is quick.
  void save() const;
  std::string record_path() const;
  // Something has happened to it since the last check. This is quick enough for the loop.
  bool seems_disturbed() const;

  // `problem`, with MPS's own account of it.
  std::string with_log(const std::string& problem) const;

 private:
  std::optional<std::vector<mps::Server>> ask_for_servers();
  std::vector<mps::Server> servers_in_sight() const;
  bool notice_if_unreachable();
  void give_up_on(std::string why);
  bool restore_settings();
  void take_exclusive_mode();
  void find_server_in_nvml(const std::vector<nvidia::Reading>& before);
};

}  // namespace gpuslice
