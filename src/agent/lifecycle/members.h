// Which processes are a slice's: those that descend from its leader, and those that bear its mark.
// A container's processes can be any user's, and their mark is a mount.
#pragma once

#include <set>

#include "base/files.h"
#include "slices/slice.h"

namespace gpuslice {

// The slice's directory, which a job's processes inherit. Empty if there is none.
std::string mark_in(const Environment& environment);

// An orphan is known only by its mark. Anybody can set that, so it must also be the owner's.
inline bool is_marked_as_in(const Slice& slice, const std::string& mark, std::optional<uid_t> uid) {
  return mark == slice.directory && uid == slice.uid;
}

// The rest read /proc, which blocks on a process that is stuck in the driver.

// The directory that a process has where a container has its slice, if this one may look.
std::optional<FileIdentity> mounted_slice_of(const Process& process);
// This one does not block.
bool is_mount_of(const Slice& slice, const std::optional<FileIdentity>& mounted);

// Drops those that have ended, and those that the slice's owner could not signal, unless they
// are in its container.
void prune_members(const Slice& slice, std::set<Process>& members);

// Adds the slice's other processes to `members`, and prunes them. If none is left, the job has no
// process, even if each of its processes starts the next and ends within a millisecond.
void gather_members(const Slice& slice, std::set<Process>& members);

// The marked processes that are `wanted`, which is asked first and should not block.
std::vector<Process> marked_processes(const Slice& slice, bool (*wanted)(const Process&));

}  // namespace gpuslice
