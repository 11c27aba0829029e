#pragma once

#include <string>
#include <vector>

#include "protocol/status.h"
#include "ui/terminal.h"

namespace gpuslice::cli {

// One picture of the machine, in lines no wider than the terminal. Their number has no limit.
std::vector<std::string> draw_status(const Status& status, const Terminal& terminal, Timestamp now);

}  // namespace gpuslice::cli
