// nvidia-cuda-mps-control: the daemon with -d or -f, and otherwise a front end to one.
#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <random>

#include "mps/daemon.h"

namespace sim::mps {
namespace {

using Arguments = std::vector<std::string_view>;

int run_daemon(Machine& machine, bool multiuser, bool foreground) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) throw Complaint{};
  Fd parent_end(ends[0]), child_end(ends[1]);
  const pid_t child = foreground ? 0 : fork();
  if (child < 0) throw Complaint{};
  if (child > 0) {
    child_end = Fd();
    if (char ready = 0; receive_value(parent_end, ready)) return 0;
    int status = 0;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
  }

  signal(SIGPIPE, SIG_IGN);
  signal(SIGCHLD, SIG_DFL);
  Daemon daemon(machine, multiuser, foreground);
  const bool late = daemon.listens_late();
  if (!late) daemon.listen();
  if (!foreground) {
    setsid();
    let_go_of({STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO});
    send_value(child_end, 'r');
  }
  if (late) daemon.listen();
  return daemon.serve();
}

bool read_line(std::string& line) {
  line.clear();
  int next = 0;
  while ((next = std::getchar()) != EOF && next != '\n') line += static_cast<char>(next);
  return next != EOF || !line.empty();
}

// How a front end ends when the daemon hangs up on it. In NVIDIA's, a thread that sends races one
// that receives, and only the first has anything to say. The odds are those of 535 and 550.
Complaint on_being_dropped(const Machine& machine) {
  std::string_view ending = machine.choice(Knob::mps_drop);
  if (ending == "mixed") {
    const unsigned percentile = std::random_device()() % 100;
    ending = percentile < 65 ? "loud" : percentile < 96 ? "quiet_success" : "quiet_failure";
  }
  if (ending != "loud") return {"", ending == "quiet_success" ? 0 : 1};
  return {"Cannot send command to MPS control daemon process",
          static_cast<int>(machine.get(Knob::mps_error_status))};
}

// Keeps the daemon to itself until stdin ends, and waits for each reply for ever.
int run_front_end(const Machine& machine, const Arguments& arguments) {
  Fd daemon = connect_to(mps_pipe_directory() + "/control_privileged");
  if (!daemon) daemon = connect_to(mps_pipe_directory() + "/control");
  if (!daemon) throw Complaint{"Cannot find MPS control daemon process"};
  send_value(daemon, MpsHello{});
  if (Verdict greeting{}; !receive_value(daemon, greeting)) throw on_being_dropped(machine);

  const bool from_arguments = !arguments.empty() && machine.choice(Knob::mps_argv) == "run";
  std::string line;
  for (const std::string_view word : arguments) line += fmt::format("{} ", word);
  for (bool first = true; from_arguments ? first : read_line(line); first = false) {
    if (line.empty()) line = " ";  // An empty packet would be the end.
    std::string reply(1 << 16, '\0');
    send_packet(daemon, line.data(), line.size());
    reply.resize(receive_packet(daemon, reply.data(), reply.size()));
    if (reply.empty()) throw on_being_dropped(machine);
    if (const auto verdict = static_cast<Verdict>(reply[0]); verdict != Verdict::kAnswered) {
      receive_packet(daemon, reply.data(), reply.size());  // Until the daemon has gone.
      return verdict == Verdict::kExitedCleanly ? 0 : 1;
    }
    std::fputs(&reply[1], stdout);
    std::fflush(stdout);
    sleep_for(machine.get(Knob::mps_command_time));
  }
  return 0;
}

int run(Machine& machine, const Arguments& arguments) {
  const auto given = [&](std::string_view flag) {
    return std::count(arguments.begin(), arguments.end(), flag) > 0;
  };
  if (given("-h")) {
    std::puts("Usage: nvidia-cuda-mps-control [-d | -f] [-multiuser-server]");
    return 0;
  }
  if (given("-S") || given("--static-partitioning") || given("-p") ||
      variable("CUDA_MPS_PROTOCOL_VERSION", "2") != "2") {
    throw Complaint{"Static partitions and protocol 3 are not simulated"};
  }
  if (!given("-d") && !given("-f")) return run_front_end(machine, arguments);
  return run_daemon(machine, given("-multiuser-server") || given("-M"), given("-f"));
}

}  // namespace
}  // namespace sim::mps

int main(int argc, char** argv) {
  sim::Machine* machine = sim::Machine::find();
  try {
    if (machine == nullptr) throw sim::mps::Complaint{"This program runs only under gpuslice-sim"};
    return sim::mps::run(*machine, {argv + 1, argv + argc});
  } catch (const sim::mps::Complaint& complaint) {
    const bool on_stdout =
        complaint.always_on_stdout ||
        (machine != nullptr && machine->choice(sim::Knob::mps_error_stream) == "stdout");
    if (!complaint.text.empty()) fmt::print(on_stdout ? stdout : stderr, "{}\n", complaint.text);
    return complaint.status;
  }
}
