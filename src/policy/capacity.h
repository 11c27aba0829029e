// How many more units of one size a GPU has room for, which is what a front end advertises to a
// scheduler that counts devices. Whatever is counted here, place() then accepts.
#pragma once

#include "slices/slice.h"

namespace gpuslice {

// Parts of one GPU, each from 0 to 1. They are not whole bytes and hundredths of a percent, since
// a slice's load is divided among its units, and the roundings would add up to a unit.
struct Load {
  double memory = 0;
  double compute = 0;

  Load operator+(Load other) const { return {memory + other.memory, compute + other.compute}; }
  Load operator/(int parts) const { return {memory / parts, compute / parts}; }
};

// What two things need that never run at the same time.
Load either(Load one, Load other);

// On a GPU that has `memory` for slices.
Load load_of(const Demand& demand, Bytes memory);
Load load_of(const Grant& grant, Bytes memory);

struct Occupancy {
  Bytes memory = 0;     // what slices could have, if there were no programs outside gpuslice
  Bytes unmanaged = 0;  // what such programs hold
  Load taken;           // by slices, and by what has been promised one
};

// One of the equal pieces that a GPU is cut into. Each has its part of the compute.
struct Piece {
  int per_gpu = 1;
  std::optional<Bytes> memory;  // nothing: its part of whatever is usable
};

// From 0 to `piece.per_gpu`.
int how_many_fit(const Piece& piece, const Occupancy& gpu);

// The compute that comes with `count` pieces of a fixed size.
Compute compute_for(int count, const Piece& piece, Mode mode);

}  // namespace gpuslice
