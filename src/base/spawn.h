// Starting programs. A child inherits no descriptor, signal mask or ignored signal, and runs in a
// session of its own, in "/". Safe in a program with threads.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/environment.h"
#include "base/fd.h"

namespace gpuslice {

struct Credentials {
  uid_t uid;
  gid_t gid;
  auto operator<=>(const Credentials&) const = default;
};

struct Command {
  std::vector<std::string> arguments;  // The first is the program's path; PATH is not searched.
  Environment environment;
  std::optional<Credentials> account;  // Run as this user, with no other groups. Needs root.
};

struct Outcome {
  std::optional<int> status;  // as a shell reports it; nothing if it was killed at the deadline
  std::string out;
  std::string err;
};

// Runs the command with `input` on its stdin, and keeps the first MiB of each output. It returns
// when the program exits, even if a daemon that it started still holds those descriptors.
Outcome run(const Command& command, Deadline deadline, std::string_view input = {});

// Starts the command as nobody's child, with both outputs on `output` (or /dev/null), and with
// its soft limits lifted. The result reaches end of file when the program and its heirs have ended,
// or have closed their stdin.
Fd start_detached(const Command& command, int output = -1);

// The absolute path of an executable on a PATH.
std::optional<std::string> find_program(const std::string& name, const std::string& search_path);

// The null-terminated array that exec takes. It points into `strings`.
std::vector<char*> exec_array(const std::vector<std::string>& strings);

}  // namespace gpuslice
