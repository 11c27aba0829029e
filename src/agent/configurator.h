// The configuration file: what it says, and which version of it is in force.
#pragma once

#include <optional>

#include "agent/loop.h"
#include "config/config.h"
#include "protocol/messages.h"

namespace gpuslice {

class Configurator {
 public:
  // Throws if the file is bad. Later, a bad file is logged and changes nothing. `on_target` is
  // called when the file comes to mean something new.
  Configurator(Loop& loop, std::optional<std::string> path, Callback on_target);

  void reload();

  // What the agent is working towards.
  const Config& target() const { return target_; }
  bool is_applied() const { return in_force_ && fingerprint_ == target_fingerprint_; }
  void mark_applied();

  // What grants are made under: the last that was fully applied, or at first the target.
  const Config& governing() const { return in_force_ ? *in_force_ : target_; }
  const std::string& fingerprint_in_force() const { return fingerprint_; }  // empty if none is
  protocol::Configuration describe(std::vector<std::string> pending) const;

 private:
  void aim_at(Config config);
  void look_again(Milliseconds delay);

  Loop& loop_;
  std::optional<std::string> path_;
  Callback on_target_;
  Config target_;
  std::string target_fingerprint_;
  std::optional<Config> in_force_;
  std::string fingerprint_;
  std::optional<std::string> rejected_;
  std::optional<std::string> loaded_text_;
  std::optional<std::string> seen_text_;
  Watch timer_;
};

}  // namespace gpuslice
