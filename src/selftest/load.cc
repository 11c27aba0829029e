#include "selftest/load.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "base/installation.h"
#include "base/text.h"
#include "client/client.h"
#include "entry/entry.h"
#include "protocol/json.h"

namespace gpuslice::selftest {
namespace {

volatile sig_atomic_t interruption = 0;

std::vector<std::string> command_line(const std::string& program, const std::string& arguments) {
  std::vector<std::string> line = words(arguments);
  line.insert(line.begin(), installed_program(program));
  return line;
}

Environment environment_in(const Slice& slice) {
  const Environment inherited = Environment::current();
  return process_entry(slice, inherited).applied_to(inherited);
}

// As `gpuslice run` does, but with the agent's answer passed back whole.
[[noreturn]] void become_job(const Request& request, const std::vector<std::string>& command,
                             Load::Library library, int output, int answer) {
  const auto tell = [&](const protocol::Reply& reply) {
    const std::string packet = protocol::encode(reply);
    send(answer, packet.data(), packet.size(), MSG_NOSIGNAL);
  };
  try {
    setsid();  // Under MPS, the terminal's signal could harm the job's neighbours.
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    const Slice slice = Client().acquire(request);
    Environment environment = environment_in(slice);
    if (library == Load::Library::kDropped) {
      Entry way_out = exit_entry(environment);
      way_out.variables.push_back(gpus_by_uuid(slice));
      environment = way_out.applied_to(environment);
    }
    tell(protocol::Granted{slice});
    execve(command[0].c_str(), exec_array(command).data(),
           exec_array(environment.entries()).data());
    throw_errno("run", command[0]);
  } catch (const Error& error) {
    tell(protocol::Failure::from(error));
    std::fprintf(stderr, "%s\n", error.what());
  } catch (...) {  // NOLINT(bugprone-empty-catch): the parent finds no answer, and says so
  }
  _exit(125);
}

// "NAME: 108 SMs, 1.7 GiB free of 2 GiB"
void read_introduction(const std::string& line, Load::Output& output) {
  const std::vector<std::string> parts = words(line.substr(line.rfind(':') + 1));
  if (parts.size() != 8 || parts[1] != "SMs,") return;
  output.sms = parse_integer<int>(parts[0]).value_or(0);
  output.memory_free = parts[2] == "0" ? 0 : parse_size(parts[2] + parts[3]);
  output.memory_total = parts[6] == "0" ? 0 : parse_size(parts[6] + parts[7]);
}

std::optional<Load::Sample> read_sample(const std::string& line) {
  const std::vector<std::string> parts = words(line, " .");
  if (parts.size() != 3) return std::nullopt;
  const auto seconds = parse_integer<std::int64_t>(parts[0]);
  const auto microseconds = parse_integer<int>(parts[1]);
  const auto kernels = parse_integer<std::int64_t>(parts[2]);
  if (!seconds || !microseconds || !kernels) return std::nullopt;
  return Load::Sample{double(*seconds) + *microseconds / 1e6, double(*kernels)};
}

}  // namespace

void catch_interrupts() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    if (signal(number, [](int caught) { interruption = caught; }) == SIG_IGN) {
      signal(number, SIG_IGN);
    }
  }
  signal(SIGCHLD, SIG_DFL);  // Ignored, it would discard exit statuses.
}

void throw_if_interrupted() {
  if (interruption != 0) throw Interrupted{interruption};
}

Load::Load(const Demand& demand, const std::string& arguments, std::vector<Transcript>& record,
           Library library)
    : record_(record), output_(memfd_create("gpuslice", MFD_CLOEXEC)) {
  throw_if_interrupted();
  static int serial = 0;
  const Request request{.name = fmt::format("selftest-{}.{}", getpid(), ++serial),
                        .command = "gpuslice-load " + arguments,
                        .demand = demand};
  std::array<int, 2> ends{};
  if (!output_ || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno("start", "a job");
  }
  const Fd ours(ends[0]);
  Fd theirs(ends[1]);
  const std::vector<std::string> command = command_line("gpuslice-load", arguments);
  pid_ = fork();
  if (pid_ < 0) throw_errno("start", "a job");
  if (pid_ == 0) become_job(request, command, library, output_.get(), theirs.get());
  theirs = Fd();

  // The child's call has a deadline of its own.
  std::string packet(protocol::kMaxCallSize, '\0');
  packet.resize(std::max<ssize_t>(recv(ours.get(), packet.data(), packet.size(), 0), 0));
  const auto reply = packet.empty() ? protocol::Failure{Code::kSystem, "a job died as it started"}
                                    : protocol::decode<protocol::Reply>(packet);
  if (const auto* failure = std::get_if<protocol::Failure>(&reply)) {
    waitpid(pid_, nullptr, 0);
    throw failure->error();
  }
  slice_ = std::get<protocol::Granted>(reply).slice;
  description_ =
      fmt::format("{} [{}, {}]", request.command, describe(demand), name_of(slice_.mode));
}

Load::~Load() {
  try {
    stop();
  } catch (const Error&) {
    if (!has_ended()) kill(pid_, SIGKILL);
  }
  Deadline(5s).ask_until([&] { return has_ended(); });
  record_.push_back({description_, stopped_ ? std::nullopt : status_, output().words});
}

bool Load::has_ended() {
  if (int status = 0; !status_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    status_ = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
  return status_.has_value();
}

void Load::stop() {
  if (has_ended() || std::exchange(stopped_, true)) return;
  Client().stop(slice_.name);
}

Load::Output Load::output() const {
  struct stat file {};
  fstat(output_.get(), &file);
  std::string text(file.st_size, '\0');
  text.resize(std::max<ssize_t>(pread(output_.get(), text.data(), text.size(), 0), 0));
  text.resize(text.rfind('\n') + 1);
  Output output;
  for (const std::string& line : words(text, "\n")) {
    if (const auto sample = read_sample(line)) {
      output.samples.push_back(*sample);
      continue;
    }
    read_introduction(line, output);
    output.words += line + "\n";
  }
  return output;
}

void Load::fail(std::string_view what) const {
  const std::vector<std::string> lines = words(output().words, "\n");
  if (!status_) throw Error(Code::kTimeout, fmt::format("a job hung, and did not {}", what));
  throw Error(Code::kSystem, fmt::format("a job did not {}, but ended with status {}: {}", what,
                                         *status_, lines.empty() ? "no output" : lines.back()));
}

Load::Output Load::wait_until(const std::function<bool(const Output&)>& condition,
                              std::string_view what, Milliseconds timeout) {
  Deadline(timeout).ask_until([&] {
    throw_if_interrupted();
    return has_ended() || condition(output());
  });
  Output seen = output();
  if (!condition(seen)) fail(what);
  return seen;
}

Load::Output Load::wait_for_success(Milliseconds duration) {
  Deadline(duration + kTimeout).ask_until([&] {
    throw_if_interrupted();
    return has_ended();
  });
  if (status_ != 0) fail("finish");
  return output();
}

Outcome Load::run_beside(const std::string& program, const std::string& arguments) const {
  Outcome outcome =
      run({command_line(program, arguments), environment_in(slice_)}, Deadline(kTimeout));
  record_.push_back({fmt::format("{} {} [in the same slice]", program, arguments), outcome.status,
                     outcome.out, outcome.err});
  return outcome;
}

}  // namespace gpuslice::selftest
