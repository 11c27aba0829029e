#include "quota/mps_commands.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "ledger/pulse.h"
#include "ledger/terms.h"
#include "quota/log.h"
#include "quota/runtime.h"

namespace gpuslice::quota {
namespace {

struct Relay {
  int from;  // what was the front end's stdin
  int to;    // the pipe that is its stdin now
  const char* whose;
};

constinit Relay relay{};

using Line = ledger::Text<256>;

std::string_view command_in(const char* line) {
  constexpr const char* kBlanks = " \t\r";
  line += std::strspn(line, kBlanks);
  return {line, std::strcspn(line, kBlanks)};
}

// terminate_client is how a job ends a process of its own without harm to the others.
bool is_harmless(std::string_view command) {
  constexpr std::string_view kOthers[] = {"",       "ps",           "help",
                                          "lspart", "device_query", "terminate_client"};
  return command.starts_with("get_") || std::ranges::count(kOthers, command) != 0;
}

void say_withheld(const char* line) {
  log(Level::kWarning, "\"%s\" is not sent, since this MPS daemon is %s", line, relay.whose);
}

// False at the end of the input. What does not fit is dropped: no command is that long.
bool read_line(Line& line) {
  line = {};
  for (std::size_t size = 0;;) {
    char next = 0;
    if (read(relay.from, &next, 1) != 1) return size != 0;
    if (next == '\n') return true;
    if (size + 1 < line.size()) line[size++] = next;
  }
}

void* pass_commands_on(void* /*unused*/) {
  for (Line line; read_line(line);) {
    const std::string_view command = command_in(line.data());
    if (is_harmless(command)) {
      const std::size_t size = std::strlen(line.data());
      line[size] = '\n';
      if (write(relay.to, line.data(), size + 1) < 0) break;
    } else {
      say_withheld(line.data());
      if (command == "quit") break;  // The session ends, as it would have.
    }
  }
  close(relay.to);
  return nullptr;
}

}  // namespace

void withhold_changes(std::span<char*> arguments, const char* whose) {
  relay.whose = whose;
  // Drivers 535 and 550 ignore a command that is given as arguments, but scripts do give them.
  if (arguments.size() > 1 && !is_harmless(command_in(arguments[1]))) {
    say_withheld(arguments[1]);
    _exit(0);
  }

  relay.from = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3);
  if (relay.from < 0 && errno == EBADF) return;  // It has no commands to read.
  std::array<int, 2> ends{};
  if (relay.from >= 0 && pipe(ends.data()) == 0 && dup2(ends[0], STDIN_FILENO) >= 0) {
    close(ends[0]);
    // Not where a closed stdout or stderr would be.
    relay.to = fcntl(ends[1], F_DUPFD_CLOEXEC, 3);
    close(ends[1]);
    errno = relay.to >= 0 ? ledger::start_thread(pass_commands_on, nullptr) : errno;
    if (errno == 0) return;
  }
  log(Level::kError, "cannot check the commands for this MPS daemon, which is %s: %s", whose,
      std::strerror(errno));
  _exit(1);
}

}  // namespace gpuslice::quota
