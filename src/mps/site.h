#pragma once

#include <optional>
#include <string>

#include "base/environment.h"
#include "base/spawn.h"

namespace gpuslice::mps {

inline constexpr const char* kControlProgram = "nvidia-cuda-mps-control";
inline constexpr const char* kServerProgram = "nvidia-cuda-mps-server";
inline constexpr const char* kPipeVariable = "CUDA_MPS_PIPE_DIRECTORY";
inline constexpr const char* kLogVariable = "CUDA_MPS_LOG_DIRECTORY";

// Where one control daemon lives, and whose it is.
struct Site {
  std::string pipe_directory;
  // Where a new daemon logs. Empty means in the pipe directory.
  std::string log_directory;
  // Root runs the daemon, and every command to it, as this user, who gets both directories. Their
  // parents must be root's alone, and the user must be able to pass through them.
  std::optional<Credentials> account;
};

// CUDA_MPS_PIPE_DIRECTORY, or else a private directory of this user's that is the same in every
// session and outlives them all. Throws Error(kDenied) if somebody else has taken that name.
std::string default_pipe_directory();

// The control program on PATH. The second form throws an Error(kMps) that says how to get it.
std::optional<std::string> find_control_program();
std::string control_program();

// The server that a daemon would run: the one on PATH, or else the one that was installed with the
// control program. Throws an Error(kMps) that says how to get it.
std::string server_program();
// A daemon finds its server through PATH alone, and Debian puts it in sbin, off a user's PATH.
void put_server_on_path(Environment& daemons);

// `environment` without whatever would put a process in a slice or under MPS's limits.
Environment clean_environment(Environment environment = Environment::current());
// `environment` with this process's slice put back, if it has one, for a program that must see the
// job's GPUs and not the machine's.
Environment in_our_slice(Environment environment = clean_environment());

}  // namespace gpuslice::mps
