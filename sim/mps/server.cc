// nvidia-cuda-mps-server. It holds a context on each GPU; its clients' turns go under its name.
// Its stdin is a socket to the daemon, which sends its settings and later the word to leave.
#include <fcntl.h>
#include <poll.h>

#include <csignal>

#include "machine/mps_protocol.h"
#include "mps/log.h"

namespace sim::mps {
namespace {

class Server {
 public:
  int run() {
    say("Startup");
    say("Connecting to control daemon on socket: " + control_);
    send_value(daemon_, AccountId{0});
    Machine* machine = Machine::find();
    const auto membership = Machine::join(Role::kMpsServer);
    MpsWelcome settings{};
    const char* failure = "no CUDA-capable device is detected";
    if (machine != nullptr && membership && receive_value(daemon_, settings) &&
        settings.gpu_count > 0) {
      failure = start(*machine, membership->id, settings);
    }
    if (failure != nullptr || !membership) {
      say(fmt::format("Failed to start : {}", failure));
      return 1;
    }
    machine->account(membership->id).server_state = ServerState::kActive;
    say("Server has started");
    send_value(daemon_, membership->id);

    if (char word = 0; receive_value(daemon_, word)) {
      say("Server has been notified to shutdown");
      say("Exiting");
      return 0;
    }
    pollfd machine_gone{membership->connection.get(), POLLIN};
    if (machine->choice(Knob::mps_orphan, settings.gpus[0]) == "stays") poll(&machine_gone, 1, -1);
    return 1;
  }

 private:
  void say(std::string_view text) { write_log(log_, "Server", getpid(), text); }

  // Returns the reason if it cannot.
  const char* start(Machine& machine, AccountId id, const MpsWelcome& settings) {
    if (access(control_.c_str(), W_OK) != 0) return "operation not permitted";
    say("Initializing server process");
    // The knob is read again and again, so that a start can be held up and then let go.
    for (const Nanos began = now();
         now() - began < machine.get(Knob::mps_server_time, settings.gpus[0]);) {
      sleep_for(kMillisecond);
    }
    for (int ordinal = 0; ordinal < settings.gpu_count; ++ordinal) {
      const int gpu = settings.gpus[ordinal];
      say(fmt::format("Creating server context on device {} ({})", ordinal, kGpuName));
      if (machine.get(Knob::mps_server_crashes, gpu) != 0 ||
          machine.get(Knob::gpu_lost, gpu) != 0) {
        return "unknown error";
      }
      if (machine.open_context(gpu, id) != Machine::Admission::kAdmitted) {
        return "CUDA-capable device(s) is/are busy or unavailable";
      }
      if (!machine.charge(gpu, id, machine.get(Knob::mps_server_memory, gpu))) {
        return "out of memory";
      }
      if (const uint64_t limit = settings.memory_limits[gpu]; limit != 0) {
        say(fmt::format("Device pinned memory limit for device {} set to {:#x} bytes", ordinal,
                        limit));
      }
    }
    say(fmt::format("Active Threads Percentage set to {:.1f}", settings.thread_percentage));
    return nullptr;
  }

  const std::string control_ = mps_pipe_directory() + "/control";
  const Fd daemon_{STDIN_FILENO};
  const Fd log_{open((mps_pipe_directory() + "/log").c_str(), O_WRONLY | O_NONBLOCK)};
};

}  // namespace
}  // namespace sim::mps

int main() {
  signal(SIGPIPE, SIG_IGN);
  return sim::mps::Server().run();
}
