// Ending a job's processes without harming its neighbours. All of this blocks.
#pragma once

#include "agent/enforce/enforcer.h"

namespace gpuslice {

struct StopOrder {
  Slice slice;
  std::vector<Process> known;  // from the kernel's word on the ledger, or from the survey
  bool whole_job = true;       // if not, only `known`
  Drain drain;
  Milliseconds grace{};
  bool main_only = false;  // as in protocol::StopTerms
};

// SIGTERM, and SIGKILL for what is left after the grace. Returns whether any had to be killed.
bool stop_processes(const StopOrder& order);

// Ends the MPS daemons and servers that a job started for itself and has left running.
void stop_own_mps(const Slice& ended, const std::vector<Process>& known_servers);

// Writes a line to the job's own stderr: its leader's, and that of `process` if that is another.
// It leaves out one that cannot be reached, or that has no room for the line.
void tell_job(const Slice& slice, const Process& process, const std::string& text);

}  // namespace gpuslice
