#pragma once

#include <optional>
#include <string>

#include "base/environment.h"
#include "base/spawn.h"

namespace gpuslice::mps {

inline constexpr const char* kControlProgram = "nvidia-cuda-mps-control";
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

// `environment` without whatever would put a process in a slice or under MPS's limits.
Environment clean_environment(Environment environment = Environment::current());

}  // namespace gpuslice::mps
