// Jupyter kernels that run in slices.
#pragma once

#include "ui/parser.h"

namespace gpuslice::cli {

void add_setup_jupyter(Parser& setup);

// Of a kernel that does not start, a notebook says only that it died. So this executes `command`,
// an IPython kernel, with no GPU, and has it answer each cell with the refusal. Returns if it
// cannot.
void become_refused_kernel(std::vector<std::string> command, const Error& refusal);

}  // namespace gpuslice::cli
