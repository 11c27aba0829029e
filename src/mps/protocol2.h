// The words of MPS's protocol 2, which every driver speaks by default. Nothing else in gpuslice
// knows them, so another protocol is another class with these members.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "mps/daemon.h"

namespace gpuslice::mps {

Error daemon_is_busy(const Site& site);
Error server_is_starting(const Site& site);
Error no_such_server(const Site& site, pid_t server);

// Each call is one run of the control program, and throws as Daemon's calls do. The caller holds
// the directory's lock.
class Protocol2 {
 public:
  explicit Protocol2(const Site& site) : site_(site) {}

  Outcome launch(const Launch& launch, Deadline deadline) const;
  static bool is_multi_user(const std::vector<std::string>& daemon_command);

  Presence probe(Deadline deadline) const;
  void quit(Milliseconds grace, Deadline deadline) const;  // whether it worked is not told

  // A command's reply as the control program gave it, for a report. No status if it was not heard.
  Outcome quote(const std::string& command, Deadline deadline) const;

  std::vector<pid_t> server_list(Deadline deadline) const;
  Server::State server_state(pid_t server, Deadline deadline) const;
  // A server is listed from the moment of its fork. Until it is ready, every command about it is
  // dropped, with an empty reply that would read as no clients, no limit or a setting made.
  bool is_ready(pid_t server, Deadline deadline) const;
  std::vector<pid_t> client_list(pid_t server, Deadline deadline) const;
  void start_server(uid_t uid, Deadline deadline) const;
  Termination terminate_client(pid_t server, pid_t client, Deadline deadline) const;

  // A setter that returns was not visibly rejected. Only reading back shows that it worked.
  Compute thread_percentage(Scope scope, Deadline deadline) const;
  void set_thread_percentage(Scope scope, Compute percentage, Deadline deadline) const;
  MemoryLimit memory_limit(Scope scope, int device, Deadline deadline) const;  // from 0 if none
  void set_memory_limit(Scope scope, int device, Bytes limit, Deadline deadline) const;
  Priority priority(Deadline deadline) const;
  void set_priority(Priority priority, Deadline deadline) const;

 private:
  struct Reply {
    Presence presence;
    std::string text;
    Outcome outcome;  // without the receipt; only if the daemon answered
  };

  Command control() const;
  Reply run_once(const std::string& input, Deadline deadline) const;
  Reply run_until_heard(const std::string& input, Deadline deadline) const;
  Reply send(const std::string& command, Deadline deadline) const;
  std::string ask(const std::string& command, Deadline deadline) const;
  std::string ask_about(Scope scope, const std::string& command, Deadline deadline) const;
  [[noreturn]] void reject(const std::string& command, const std::string& reply) const;

  const Site& site_;
};

}  // namespace gpuslice::mps
