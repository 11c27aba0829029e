// Apptainer and Singularity take mounts from the environment, even with --cleanenv. So a slice's
// variables can reach the containers that its job starts, wherever in the job that happens.
#pragma once

#include "entry/entry.h"

namespace gpuslice::apptainer {

// Adds the slice's mounts to those in `inherited`, in place of any other slice's.
std::vector<Assignment> bind(const std::string& slice_directory, const Environment& inherited);
// Takes them out again. A mount whose source has gone would fail every container.
std::vector<Assignment> unbind(const Environment& inherited);

}  // namespace gpuslice::apptainer
