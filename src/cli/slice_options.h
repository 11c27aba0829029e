#pragma once

#include "slices/request.h"
#include "ui/parser.h"

namespace gpuslice::cli {

// --memory, --share, --gpu and the other options that say what slice is wanted.
void add_demand_options(Parser& command, Demand& demand);

// --wait[=TIME]. With no time, it is a century.
void add_wait_option(Parser& command, std::optional<Milliseconds>& wait, const std::string& help);

// What a percentage of compute is a percentage of.
constexpr std::string_view shared_under(Mode mode) {
  return mode == Mode::kOverlap ? "SMs" : "time";
}

}  // namespace gpuslice::cli
