#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gpuslice::slurm {

// Slurm's notation for many names: "n[08-10,15],login" or "/dev/nvidia[0-3]". Throws
// Error(kInvalid) if it is malformed, or stands for more names than any cluster has.
std::vector<std::string> expand_hostlist(std::string_view list);

bool hostlist_contains(std::string_view list, const std::string& name);

// Splits at the commas that are outside `open` and `close`, leaving out empty items.
std::vector<std::string> split_outside(std::string_view list, char open, char close);

}  // namespace gpuslice::slurm
