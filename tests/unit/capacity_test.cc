#include "policy/capacity.h"

#include <gtest/gtest.h>

namespace gpuslice {
namespace {

constexpr Bytes kMemory = 24 * kGiB - 300 * kMiB;
constexpr Piece kOneGib{.per_gpu = 23, .memory = kGiB};

TEST(Capacity, EachShareThatIsTakenLeavesExactlyOneFewer) {
  for (const int shares : {1, 3, 7, 48, 141, 20'000}) {
    Occupancy gpu{.memory = kMemory};
    for (int left = shares; left >= 0; --left) {
      ASSERT_EQ(how_many_fit({.per_gpu = shares}, gpu), left);
      gpu.taken = gpu.taken + load_of(Demand{.share = Fraction{1, shares}}, kMemory);
    }
    EXPECT_EQ(how_many_fit({.per_gpu = shares}, gpu), 0) << "an overbooked GPU";
  }
}

TEST(Capacity, TheScarcerOfMemoryAndComputeDecides) {
  const auto quarters_beside = [](const Demand& demand) {
    return how_many_fit({.per_gpu = 4}, {.memory = kMemory, .taken = load_of(demand, kMemory)});
  };
  EXPECT_EQ(quarters_beside({.memory = kGiB}), 3);
  EXPECT_EQ(quarters_beside({.memory = kGiB, .compute = 6000}), 1);
  EXPECT_EQ(quarters_beside({.memory = 12 * kGiB, .compute = 100}), 1);
  EXPECT_EQ(quarters_beside({}), 0);
}

TEST(Capacity, ProgramsOutsideGpusliceCostFixedSizesButNotShares) {
  const Occupancy gpu{.memory = kMemory, .unmanaged = 3 * kGiB};
  EXPECT_EQ(how_many_fit(kOneGib, gpu), 20);
  EXPECT_EQ(how_many_fit({.per_gpu = 23}, gpu), 23);
}

TEST(Capacity, APieceGetsNoLessComputeThanItsModeCanGive) {
  const Piece piece{.per_gpu = 140, .memory = kGiB};
  EXPECT_EQ(compute_for(1, piece, Mode::kIsolated), 71);
  EXPECT_EQ(compute_for(1, piece, Mode::kOverlap), 100);
  EXPECT_EQ(compute_for(70, piece, Mode::kOverlap), 5000);
}

}  // namespace
}  // namespace gpuslice
