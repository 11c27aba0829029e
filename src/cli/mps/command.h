// What the files of `gpuslice mps` share. It is one MPS daemon, handled by hand, with no agent.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "mps/daemon.h"
#include "ui/parser.h"

namespace gpuslice::cli {

// The options that all of its subcommands have.
struct MpsTarget {
  std::optional<std::string> pipe_directory;
  Milliseconds timeout{};

  void add_options(Parser& command, Milliseconds default_timeout);
  mps::Daemon daemon(const std::string& log_directory = {}) const;
  // The same, for a command that changes it. In a shared slice, the directory must be named.
  mps::Daemon own_daemon(const std::string& log_directory = {}) const;
};

// Which settings `get` and `set` are about.
struct MpsScope {
  mps::Scope server;
  std::optional<int> device;

  void add_options(Parser& command);
  std::vector<int> devices(const mps::Daemon& daemon) const;  // `device`, or all that it has
};

// In report.cc.
void add_mps_status_command(Parser& mps);
void add_mps_get_command(Parser& mps);

// In gpus.cc. Both give UUIDs.
// The GPUs that --gpu names, or else those that CUDA_VISIBLE_DEVICES allows; none means all.
std::vector<std::string> wanted_gpus(const std::optional<std::string>& option);
// The GPUs of a running daemon. Where it was given none, they are in NVML's order and not its own.
std::vector<std::string> gpus_of(const mps::Instance& instance);

}  // namespace gpuslice::cli
