#include "policy/capacity.h"

#include <cmath>

namespace gpuslice {
namespace {

double ratio(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<std::int64_t>(whole, 1));
}

}  // namespace

Load either(Load one, Load other) {
  return {std::max(one.memory, other.memory), std::max(one.compute, other.compute)};
}

Load load_of(const Demand& demand, Bytes memory) {
  if (demand.memory) {
    return load_of(Grant{.memory = *demand.memory, .compute = demand.compute.value_or(0)}, memory);
  }
  const Fraction share = demand.share.value_or(Fraction{});
  const double part = ratio(share.numerator, share.denominator);
  return {part, part};
}

Load load_of(const Grant& grant, Bytes memory) {
  return {ratio(grant.memory, memory), ratio(grant.compute, kWholeGpu)};
}

int how_many_fit(const Piece& piece, const Occupancy& gpu) {
  constexpr double kRoundingError = 1e-6;
  const double memory_left = 1 - gpu.taken.memory;
  // Programs outside gpuslice make every share smaller, so that as many fit as before. A fixed size
  // cannot shrink, so fewer of those fit.
  const double by_memory = piece.memory ? memory_left * ratio(gpu.memory, *piece.memory) -
                                              ratio(gpu.unmanaged, *piece.memory)
                                        : memory_left * piece.per_gpu;
  const double by_compute = (1 - gpu.taken.compute) * piece.per_gpu;
  return static_cast<int>(
      std::max(0.0, std::floor(std::min(by_memory, by_compute) + kRoundingError)));
}

// MPS gives no less than 1%, which is more than one GiB's part of a GPU with over 100 GiB.
Compute compute_for(int count, const Piece& piece, Mode mode) {
  const Compute least = mode == Mode::kOverlap ? kLeastMpsCompute : 1;
  return std::max(least, static_cast<Compute>(Fraction{count, piece.per_gpu}.of(kWholeGpu)));
}

}  // namespace gpuslice
