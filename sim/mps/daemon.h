// The MPS control daemon, protocol 2.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "machine/mps_protocol.h"

namespace sim::mps {

// A reply is one packet: one of these bytes, then the text.
enum class Verdict : char {
  kGreeted = 'g',
  kAnswered = 'a',
  kExitedCleanly = '0',
  kExitedByForce = '1'
};

// The CUDA version of driver 550, which differs in several ways from 535 before it.
constexpr int kDriver550 = 12040;

// The control program cannot go on.
struct Complaint {
  std::string text;
  int status = 1;
  bool always_on_stdout = false;
};

class Daemon {
 public:
  // Takes the pipe directory over, or throws a Complaint.
  Daemon(Machine& machine, bool multiuser, bool foreground);

  bool listens_late() const { return knob(Knob::mps_socket_delay) > 0; }
  void listen();
  // Returns the exit status.
  int serve();

 private:
  struct Peer {
    Fd connection;
    ucred credentials{};
    bool privileged = false;
    AccountId account = 0;
  };

  struct Server {
    pid_t pid;
    uid_t uid;
    Fd channel;
    MpsWelcome settings;  // For its next client. `settings.server` is 0 until it is ready.
    std::list<Peer> clients;
    bool connected = false, draining = false, dismissed = false;
    ServerState logged_state = ServerState::kInitializing;
  };

  // The greatest value on any of the daemon's GPUs.
  int64_t knob(Knob which) const;
  std::string_view choice(Knob which) const {
    return kKnobs[static_cast<size_t>(which)].choice(knob(which));
  }
  void say(std::string_view text) const;
  void say_for_server(std::string_view text) const;
  // Does nothing for a while, as a wedged daemon does, but does not outlive the machine.
  void stall() const;

  void wait_for_events() const;
  void accept_peers();
  void greet(Peer peer);
  void serve_front_end();
  void watch_server();
  void hear_from(Server& server);
  void bury(const Server& server);
  void copy_server_log() const;
  void admit_clients();
  void start_server(uid_t uid);
  void dismiss_server(bool by_force);
  ServerState server_state() const;
  // The GPU that the key of a memory limit applies to.
  std::optional<int> limited_gpu(std::string_view name) const;
  int finish();

  friend class Commands;
  // Nothing for `quit`, which `finish` answers.
  std::optional<std::string> execute(const std::string& line, const Peer& caller);

  Machine& machine_;
  const bool multiuser_;
  const std::string directory_ = mps_pipe_directory();
  std::vector<int> gpus_;
  Fd machine_connection_, lock_, control_, privileged_control_, log_pipe_, control_log_,
      server_log_;

  double default_percentage_ = thread_percentage_variable();
  std::vector<std::pair<std::string, uint64_t>>
      default_limits_;  // As they were spelt, oldest first.
  int64_t default_priority_ = parse_number(variable("CUDA_MPS_CLIENT_PRIORITY")).value_or(0);

  std::list<Peer> strangers_, waiting_;
  Peer front_end_;
  std::optional<Server> server_;
  int failed_starts_ = 0;  // for the clients that are waiting now
  bool last_server_failed_ = false;
  std::optional<Nanos> quit_deadline_;  // Set once `quit` has been given.
  bool forced_ = false;
};

}  // namespace sim::mps
