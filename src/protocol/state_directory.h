#pragma once

#include <string>

#include "base/deadline.h"
#include "base/gpu_uuid.h"

namespace gpuslice {

// Where an agent's socket and state are.
class StateDirectory {
 public:
  static constexpr const char* kVariable = "GPUSLICE_STATE_DIR";
  static constexpr const char* kSystemPath = "/run/gpuslice";

  explicit StateDirectory(std::string path) : path_(std::move(path)) {}

  // GPUSLICE_STATE_DIR, or else the system agent's if there is one, or else this user's.
  static StateDirectory for_client();
  // GPUSLICE_STATE_DIR, or else the system agent's. For front ends that serve a scheduler.
  static StateDirectory for_system();
  // In /tmp, because logging out empties the user's part of /run and /dev/shm.
  static StateDirectory personal();

  // Creates the directory if need be. Throws unless it is this user's, and closed to others'
  // writes.
  void claim() const;
  // Whether this user's client may start an agent here.
  bool allows_agent_on_demand() const;

  // A cleaner can take the socket and the lock from a live agent, and a second agent would then
  // grant the same memory again. So an agent also listens at a name that is in no file system.
  std::string door(uid_t agent) const;
  // Has that user's agent, if there is one, put its files back. False if it does not answer.
  bool knock(uid_t agent, Deadline deadline) const;

  const std::string& path() const { return path_; }
  std::string socket() const { return path_ + "/agent.sock"; }
  std::string start_lock() const { return path_ + "/start.lock"; }
  // Left by a system agent. It holds the path of that agent's configuration, if it had one.
  std::string system_marker() const { return path_ + "/system"; }
  // Links to installations whose own paths LD_PRELOAD cannot carry begin so.
  static constexpr std::string_view kLibraryLinkPrefix = "lib-";
  std::string log() const { return path_ + "/agent.log"; }
  std::string history() const { return path_ + "/history.jsonl"; }
  std::string queue() const { return path_ + "/queue.jsonl"; }
  std::string vacancies() const { return path_ + "/vacancies.jsonl"; }
  std::string job_logs() const { return path_ + "/logs"; }  // of its owner's detached jobs
  // Where the agent keeps what must outlast a reboot, and the names of the files there.
  std::string lasting_directory() const;
  static constexpr const char* kAccountsFile = "/history.db";
  static constexpr const char* kDrainsFile = "/drained.jsonl";
  std::string slice_records() const { return path_ + "/slice-records"; }
  std::string daemon_records() const { return path_ + "/daemon-records"; }
  std::string daemons() const { return path_ + "/mps"; }
  // An Acquire call that a scheduler has left there, which the lease's user may then make too.
  std::string standing_lease(const std::string& key) const { return standing_leases() + "/" + key; }
  std::string standing_leases() const { return path_ + "/standing-leases"; }
  std::string turns() const { return path_ + "/turns"; }
  std::string turn_page(const GpuUuid& gpu) const { return turns() + "/" + gpu.text; }
  // Containers' slices are open to any user, so they lie where only a mount can lead.
  std::string slices(bool any_user) const { return path_ + (any_user ? "/containers" : "/slices"); }
  // The same for one user's containers. That user may pass too, since a rootless engine has to.
  std::string containers_of(uid_t uid) const {
    return user_containers() + "/" + std::to_string(uid);
  }
  std::string user_containers() const { return path_ + "/user-containers"; }

 private:
  std::string path_;
};

}  // namespace gpuslice
