#pragma once

#include "slices/request.h"
#include "ui/parser.h"

namespace gpuslice::cli {

// --memory, --share, --gpu and the other options that say what slice is wanted.
void add_demand_options(Parser& command, Demand& demand);

// Those, and the rest that `run` and a container have in common: --name, --wait and --keep.
void add_request_options(Parser& command, Request& request);

// --wait[=TIME]. With no time, it is a century.
void add_wait_option(Parser& command, std::optional<Milliseconds>& wait, const std::string& help);

// The hidden --coded-errors, by which the Python package learns what kind of failure it was.
void add_coded_errors_option(Parser& command);

int parse_count(const std::string& text);

// What a percentage of compute is a percentage of.
constexpr std::string_view shared_under(Mode mode) {
  return mode == Mode::kOverlap ? "SMs" : "time";
}

}  // namespace gpuslice::cli
