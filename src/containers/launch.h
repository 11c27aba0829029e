// How `gpuslice run` gets its command into a slice. As a rule the variables do that. But a
// container inherits none of them, and some programs drop them.
#pragma once

#include <functional>

#include "containers/engine_command.h"
#include "slices/request.h"

namespace gpuslice::containers {

// As process_entry(). But where a slice holds without the quota library, a command that is sure to
// lack that is told its GPUs by UUID.
Entry command_entry(const Slice& slice, const std::vector<std::string>& command,
                    const Environment& inherited);

class Launch {
 public:
  // Throws, with what to type instead, for a container that the slice could not hold. `options`
  // gives those that describe the slice, as the user gave them.
  Launch(std::vector<std::string> command,
         const std::function<std::vector<std::string>()>& options);

  void amend(Request& request) const;

  // Once the slice has been granted: whether the command will leave it, and what to run.
  std::optional<std::string> warning(const Slice& slice) const;
  std::vector<std::string> command_in(const Slice& slice) const;
  Entry entry_to(const Slice& slice, const Environment& inherited) const;

 private:
  // The command is only the client of an engine, and the job is the container.
  bool is_a_client() const;

  std::vector<std::string> command_;
  std::optional<EngineCommand> engine_;
};

}  // namespace gpuslice::containers
