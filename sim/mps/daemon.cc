#include "mps/daemon.h"

#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "mps/log.h"

namespace sim::mps {
namespace {

constexpr size_t kLongestDirectory = 87;
constexpr char kPidFile[] = "/nvidia-cuda-mps-control.pid";
constexpr int kConnectionFailed = 805, kServerNotReady = 807;
constexpr int kStartsForAClient = 6;
constexpr Nanos kTick = 20 * kMillisecond;

bool readable(const Fd& descriptor) {
  pollfd request{descriptor.get(), POLLIN};
  return poll(&request, 1, 0) > 0;
}

Fd create(const std::string& path, int flags, mode_t mode) {
  Fd file(open(path.c_str(), flags | O_CREAT | O_CLOEXEC, mode));
  fchmod(file.get(), mode);
  return file;
}

}  // namespace

Daemon::Daemon(Machine& machine, bool multiuser, bool foreground)
    : machine_(machine),
      multiuser_(multiuser),
      gpus_(apply_visible_devices(machine, machine.cuda_order()).gpus) {
  if (auto membership = Machine::join(Role::kNone)) {
    machine_connection_ = std::move(membership->connection);
  }
  if (mkdir(directory_.c_str(), 0777) == 0) chmod(directory_.c_str(), 0777);
  const std::string logs = variable("CUDA_MPS_LOG_DIRECTORY", Machine::directory() + "/tmp");
  control_log_ = foreground ? Fd(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3))
                            : create(logs + "/control.log", O_WRONLY | O_APPEND, 0644);
  server_log_ = create(logs + "/server.log", O_WRONLY | O_APPEND, 0644);

  lock_ = create(directory_ + "/control_lock", O_RDWR, 0666);
  if (!lock_) throw Complaint{"Cannot open the pipe directory " + directory_};
  struct flock whole_file {
    .l_type = F_WRLCK
  };
  if ((choice(Knob::mps_lock) == "flock" ? flock(lock_.get(), LOCK_EX | LOCK_NB)
                                         : fcntl(lock_.get(), F_SETLK, &whole_file)) != 0) {
    throw Complaint{"An instance of this daemon is already running",
                    static_cast<int>(knob(Knob::mps_error_status)), true};
  }
  say("Starting control daemon using socket " + directory_ + "/control");
  if (directory_.size() > kLongestDirectory || knob(Knob::mps_start_fails) != 0) throw Complaint{};
  if (multiuser && geteuid() != 0) {
    throw Complaint{"Multi-user mode needs the daemon to run as root"};
  }

  if (knob(Knob::driver_version) >= kDriver550) {
    const std::string pid = fmt::format("{}\n", getpid());
    std::ignore = write(create(directory_ + kPidFile, O_WRONLY | O_TRUNC, 0666).get(), pid.data(),
                        pid.size());
  }
  const std::string fifo = directory_ + "/log";
  mkfifo(fifo.c_str(), 0777);
  log_pipe_ = create(fifo, O_RDWR | O_NONBLOCK, 0777);

  const MemoryLimits inherited = memory_limits_variable(machine, gpus_).limits;
  for (size_t ordinal = 0; ordinal < gpus_.size(); ++ordinal) {
    if (inherited[gpus_[ordinal]] != 0) {
      default_limits_.emplace_back(std::to_string(ordinal), inherited[gpus_[ordinal]]);
    }
  }
  raise_descriptor_limit();
}

void Daemon::listen() {
  sleep_for(knob(Knob::mps_socket_delay));
  const auto open_socket = [&](const char* name, mode_t mode) {
    unlink((directory_ + name).c_str());
    Fd socket = listen_on(directory_ + name, mode);
    if (!socket) throw Complaint{"Cannot listen on " + directory_ + name};
    return socket;
  };
  privileged_control_ = open_socket("/control_privileged", 0755);
  control_ = open_socket("/control", 0666);
  say("To connect CUDA applications to this daemon, set env CUDA_MPS_PIPE_DIRECTORY=" + directory_);
  say(fmt::format("CUDA MPS Control binary version: {}", knob(Knob::driver_version)));
}

int64_t Daemon::knob(Knob which) const {
  int64_t greatest = gpus_.empty() ? machine_.get(which) : 0;
  for (const int gpu : gpus_) greatest = std::max(greatest, machine_.get(which, gpu));
  return greatest;
}

void Daemon::say(std::string_view text) const {
  write_log(control_log_, "Control", getpid(), text);
}

void Daemon::say_for_server(std::string_view text) const {
  if (server_) write_log(server_log_, "Server", server_->pid, text);
}

void Daemon::stall() const {
  if (readable(machine_connection_)) _exit(1);
  sleep_for(kTick);
}

int Daemon::serve() {
  while (!readable(machine_connection_)) {
    wait_for_events();
    while (knob(Knob::mps_daemon_hangs) != 0) stall();
    watch_server();
    serve_front_end();
    accept_peers();
    admit_clients();
    if (!quit_deadline_ || knob(Knob::mps_quit_hangs) != 0) continue;
    if (!server_) return finish();
    server_->draining = true;
    if (now() >= *quit_deadline_) dismiss_server(true);
  }
  return 1;
}

void Daemon::wait_for_events() const {
  std::vector<pollfd> watched;
  const auto watch = [&](const Fd& descriptor) { watched.push_back({descriptor.get(), POLLIN}); };
  for (const Fd* own : {&machine_connection_, &control_, &privileged_control_, &log_pipe_,
                        &front_end_.connection}) {
    watch(*own);
  }
  for (const Peer& peer : strangers_) watch(peer.connection);
  if (server_) {
    watch(server_->channel);
    for (const Peer& peer : server_->clients) watch(peer.connection);
  }
  const bool unsettled = quit_deadline_ || !waiting_.empty() || (server_ && server_->draining);
  poll(watched.data(), watched.size(), unsettled ? kTick / kMillisecond : -1);
}

void Daemon::accept_peers() {
  for (auto next = strangers_.begin(); next != strangers_.end();) {
    const auto peer = next++;
    if (!readable(peer->connection)) continue;
    greet(std::move(*peer));
    strangers_.erase(peer);
  }
  for (const Fd* listener : {&control_, &privileged_control_}) {
    if (!readable(*listener)) continue;
    say("Accepting connection...");
    Fd connection(accept4(listener->get(), nullptr, nullptr, SOCK_CLOEXEC));
    const ucred credentials = peer_of(connection);
    if (connection) {
      strangers_.push_back({std::move(connection), credentials, listener == &privileged_control_});
    }
  }
}

void Daemon::greet(Peer peer) {
  MpsHello hello{};
  if (!receive_value(peer.connection, hello)) return say("User did not send valid credentials");
  peer.account = hello.client;
  if (hello.client != 0) {
    say("User did not send valid credentials");
    say(fmt::format(
        "NEW CLIENT {} from user {}: {}", peer.credentials.pid, peer.credentials.uid,
        server_ ? "Server already exists" : "Server is not ready, push client to pending list"));
    waiting_.push_back(std::move(peer));
  } else if (!front_end_.connection) {  // A second is dropped.
    say("NEW UI");
    send_value(peer.connection, Verdict::kGreeted);
    front_end_ = std::move(peer);
  }
}

void Daemon::serve_front_end() {
  while (readable(front_end_.connection)) {
    std::string line(4096, '\0');
    line.resize(receive_packet(front_end_.connection, line.data(), line.size()));
    if (line.empty()) {
      say("UI closed");
      front_end_ = {};
      return;
    }
    say("Cmd:" + line);
    const auto reply = execute(line, front_end_);
    if (!reply) return;
    if (!reply->empty()) say(std::string_view(*reply).substr(0, reply->find('\n')));
    const std::string packet = static_cast<char>(Verdict::kAnswered) + *reply;
    send_packet(front_end_.connection, packet.data(), packet.size());
  }
}

ServerState Daemon::server_state() const {
  if (!server_ || server_->settings.server == 0) return ServerState::kInitializing;
  return machine_.account(server_->settings.server).server_state;
}

// A server says that it has connected, by an account of 0, and then that it is ready, by its own.
void Daemon::hear_from(Server& server) {
  if (!receive_value(server.channel, server.settings.server)) return bury(server);
  server.connected = true;
  if (server.settings.server != 0) return say(fmt::format("NEW SERVER {}: Ready", server.pid));
  say("Accepting connection...");
  pollfd events[] = {{server.channel.get(), POLLIN}, {machine_connection_.get(), POLLIN}};
  if (choice(Knob::mps_starting_server) == "blocks") poll(events, 2, -1);
  if (readable(server.channel)) hear_from(server);
}

void Daemon::bury(const Server& server) {
  int status = 0;
  waitpid(server.pid, &status, 0);
  last_server_failed_ = status != 0;
  if (last_server_failed_ && server.connected) {
    say("Server encountered a fatal exception. Shutting down");
  }
  copy_server_log();
  say(fmt::format("Server {} exited with status {}", server.pid,
                  WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status)));
  if (server.settings.server == 0 && ++failed_starts_ == kStartsForAClient) {
    for (const Peer& peer : std::exchange(waiting_, {})) {
      send_value(peer.connection, MpsWelcome{kConnectionFailed});
    }
  }
  server_.reset();
}

void Daemon::copy_server_log() const {
  char text[4096];
  for (ssize_t size = 0; (size = read(log_pipe_.get(), text, sizeof text)) > 0;) {
    std::ignore = write(server_log_.get(), text, size);
  }
}

void Daemon::watch_server() {
  if (server_ && readable(server_->channel)) hear_from(*server_);
  copy_server_log();
  if (!server_) return;
  Server& server = *server_;

  // A client says nothing more, so one that is readable has gone.
  const size_t departures = server.clients.remove_if([&](const Peer& client) {
    if (!readable(client.connection)) return false;
    say_for_server(fmt::format("Client process {} disconnected", client.credentials.pid));
    return true;
  });
  if (departures > 0) Machine::settle();
  const ServerState state = server_state();
  if (state != server.logged_state && state == ServerState::kFault) {
    say_for_server("Volta MPS: Server is handling a fatal GPU error.");
  }
  if (state != server.logged_state && state == ServerState::kWedged) {
    say_for_server("Server teardown in progress, status 807");
  }
  server.logged_state = state;
  const auto is_faulted = [&](const Peer& client) {
    return machine_.account(client.account).error == kGpuFaultError;
  };
  if (state == ServerState::kFault &&
      std::none_of(server.clients.begin(), server.clients.end(), is_faulted)) {
    machine_.account(server.settings.server).server_state = ServerState::kActive;
  }
  if (server.draining && server.clients.empty() && state == ServerState::kActive) {
    dismiss_server(false);
  }
}

void Daemon::admit_clients() {
  // Whether the client has had its answer.
  const auto answer = [&](Peer& peer) {
    const auto turn_away = [&](int error) {
      return send_value(peer.connection, MpsWelcome{error}), true;
    };
    const uid_t uid = multiuser_ ? 0 : peer.credentials.uid;
    if (readable(peer.connection)) return true;
    if (knob(Knob::mps_client_hangs) != 0) return false;
    if (knob(Knob::mps_fallback) != 0) return turn_away(0);
    if (quit_deadline_ || (geteuid() != 0 && uid != geteuid())) return turn_away(kConnectionFailed);
    if (!server_) start_server(uid);
    if (!server_ || server_state() == ServerState::kInitializing || server_->dismissed) {
      return false;
    }
    if (server_state() != ServerState::kActive || server_->draining) {
      return turn_away(kServerNotReady);
    }
    if (server_->uid != uid) {
      if (server_->clients.empty()) dismiss_server(false);
      return !server_->dismissed && choice(Knob::mps_other_user) == "refused" &&
             turn_away(kServerNotReady);
    }
    if (!machine_.alive(peer.account)) return turn_away(kConnectionFailed);
    machine_.account(peer.account).parent = server_->settings.server;
    send_value(peer.connection, server_->settings);
    say_for_server(
        fmt::format("Client {{PID: {}, Context ID: 0}} connected", peer.credentials.pid));
    server_->clients.push_back(std::move(peer));
    return true;
  };
  waiting_.remove_if(answer);
  if (waiting_.empty()) failed_starts_ = 0;
}

void Daemon::start_server(uid_t uid) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) return;
  Fd ours(ends[0]);
  const Fd theirs(ends[1]);
  const pid_t pid = fork();
  if (pid < 0) return;
  if (pid == 0) {
    dup2(theirs.get(), STDIN_FILENO);
    if (uid == geteuid() || (setgroups(0, nullptr) == 0 && setgid(uid) == 0 && setuid(uid) == 0)) {
      execlp("nvidia-cuda-mps-server", "nvidia-cuda-mps-server", nullptr);  // by PATH alone
    }
    _exit(1);
  }
  say(fmt::format("Starting new server {} for user {}", pid, uid));
  MpsWelcome settings{.thread_percentage = default_percentage_,
                      .gpu_count = static_cast<int>(gpus_.size())};
  std::copy(gpus_.begin(), gpus_.end(), settings.gpus.begin());
  for (const auto& [name, bytes] : default_limits_) {
    if (const auto gpu = limited_gpu(name)) settings.memory_limits[*gpu] = bytes;
  }
  send_value(ours, settings);
  server_ = {pid, uid, std::move(ours), settings};
}

std::optional<int> Daemon::limited_gpu(std::string_view name) const {
  if (name.starts_with("GPU-") && choice(Knob::mps_uuid_limits) == "ignored") return std::nullopt;
  return find_gpu(machine_, gpus_, name);
}

void Daemon::dismiss_server(bool by_force) {
  if (!server_ || (server_->dismissed && !by_force)) return;
  say(fmt::format("Try shutting down server {}, backoff is disabled", server_->pid));
  server_->dismissed = true;
  if (by_force && (!server_->clients.empty() || server_state() != ServerState::kActive)) {
    forced_ = quit_deadline_.has_value();
    kill(server_->pid, SIGKILL);
  } else {
    send_value(server_->channel, 'q');
  }
}

int Daemon::finish() {
  const bool failed = forced_ || last_server_failed_;
  say(fmt::format("Exit with status {}", failed ? 1 : 0));
  unlink((directory_ + kPidFile).c_str());
  unlink((directory_ + "/log").c_str());
  for (Fd* held : {&control_, &privileged_control_, &lock_}) *held = Fd();
  send_value(front_end_.connection, failed ? Verdict::kExitedByForce : Verdict::kExitedCleanly);
  return failed ? 1 : 0;
}

}  // namespace sim::mps
