// What puts a process into a slice, and takes it out. container.h has the same for a container.
//
// This folder is the only host code that names the quota library, a slice's variables and the paths
// inside a container. A front end renders an Entry in its own way: by setenv, as the lines of a
// TaskProlog, or as an answer to kubelet.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/environment.h"
#include "slices/slice.h"

namespace gpuslice {

struct Assignment {
  std::string name;
  std::optional<std::string> value;  // nothing: unset it
};

struct Mount {
  std::string container_path;
  std::string host_path;
  bool read_only = true;
};

// It has the shape of CDI's container edits.
struct Entry {
  std::vector<Assignment> variables;
  std::vector<Mount> mounts;

  Environment applied_to(Environment environment) const;
};

// Takes a process with the environment `inherited` into the slice. Throws as
// preloadable_quota_library() does.
Entry process_entry(const Slice& slice, const Environment& inherited);

// Only the quota library knows the slice's own numbering. This leads a program that will not have
// it to the same GPUs. It is not the rule, since vLLM 0.21 and others take nothing but numbers.
Assignment gpus_by_uuid(const Slice& slice);

// Takes a process with the environment `inherited` out of its slice, and rids it of the quota
// library. Its choice of GPUs and its thread percentage stay, since a scheduler sets those too.
Entry exit_entry(const Environment& inherited);

// Takes a process into the same slice as one whose environment is `inside`, for a helper that must
// see the job's GPUs but is no client of MPS. Empty if `inside` names no slice.
Entry helper_entry(const Environment& inside);

// The part of an Entry that MPS reads: the daemon and the limits, or else that there are none.
std::vector<Assignment> mps_variables(const Slice& slice);

}  // namespace gpuslice
