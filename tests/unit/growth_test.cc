#include "policy/growth.h"

#include <gtest/gtest.h>

#include "gpu_states.h"

namespace gpuslice {
namespace {

// A slice with 4 GiB and a quarter of the compute, beside another like it on a 16 GiB GPU.
class GrowthTest : public testing::Test {
 protected:
  GrowthTest() {
    for (const SliceId id : {1, 2}) {
      gpu_.tenants.push_back({.id = id, .memory = 4 * kGiB, .compute = kWholeGpu / 4});
    }
  }

  std::string outcome_of(const Change& change) const {
    try {
      return grow(slice_, change, gpu_states_) == Growth::kReady ? "ready" : "draining";
    } catch (const Error& error) {
      return error.cause();
    }
  }

  std::vector<GpuState> gpu_states_ = make_rooms({16, 8});
  GpuState& gpu_ = gpu_states_[0];
  Slice slice_{.id = 2, .name = "job", .grants = {{gpu_.gpu, 4 * kGiB, kWholeGpu / 4}}};
};

TEST_F(GrowthTest, MayTakeAllThatIsFreeAndNoMore) {
  EXPECT_EQ(outcome_of({12 * kGiB, kWholeGpu / 4 * 3}), "ready");
  EXPECT_EQ(outcome_of({.memory = 12 * kGiB + 1}), "job can have at most 12 GiB on GPU 0");
  EXPECT_EQ(outcome_of({.compute = kWholeGpu}), "job can have at most 75% of compute on GPU 0");
}

TEST_F(GrowthTest, WaitsOnlyForTheDrainingMemoryThatItNeeds) {
  gpu_.draining = 6 * kGiB;
  EXPECT_EQ(outcome_of({.memory = 6 * kGiB}), "ready");
  EXPECT_EQ(outcome_of({.memory = 7 * kGiB}), "draining");
}

TEST_F(GrowthTest, NeedsRoomOnEachOfTheSlicesGpus) {
  slice_.grants.push_back({gpu_states_[1].gpu, 4 * kGiB});
  gpu_states_[1].tenants.push_back({.id = slice_.id, .memory = 4 * kGiB});
  EXPECT_EQ(outcome_of({.memory = 9 * kGiB}), "job can have at most 8 GiB on GPU 1");
  gpu_states_.pop_back();
  EXPECT_EQ(outcome_of({.memory = kGiB}), "GPU-11ab is no longer there");
}

TEST_F(GrowthTest, IntoKeptRoomIsOnlyForASliceThatTheHolderWaitsForAnyway) {
  gpu_.reservation = Reservation{.name = "large", .since = 1, .spare_memory = kGiB};
  EXPECT_EQ(outcome_of({.memory = 6 * kGiB}),
            "job can have at most 5 GiB on GPU 0, where room is kept for 'large' in the queue");
  gpu_.reservation = Reservation{.name = "large", .since = 2, .spare_memory = kGiB};
  EXPECT_EQ(outcome_of({.memory = 6 * kGiB}), "ready");
}

TEST_F(GrowthTest, BesideAnMpsServerReachesOnlyHalfOfTheTime) {
  gpu_.tenants.front().mode = Mode::kOverlap;
  EXPECT_EQ(outcome_of({.compute = kWholeGpu / 2 + 1}),
            "job can have at most 50% of compute on GPU 0, beside its MPS server");
}

TEST_F(GrowthTest, IsRefusedOnAnUnhealthyOrOverfullGpuThoughShrinkingIsNot) {
  gpu_.fault = "it is lost";
  EXPECT_EQ(outcome_of({.memory = 5 * kGiB}), "GPU 0 is unhealthy: it is lost");
  gpu_.usable = kGiB;
  EXPECT_EQ(outcome_of({.memory = 5 * kGiB}), "job can have at most 4 GiB on GPU 0");
  EXPECT_EQ(outcome_of({.memory = 3 * kGiB}), "ready");
}

TEST_F(GrowthTest, IsRefusedIfNothingCouldKeepToIt) {
  EXPECT_EQ(outcome_of({}), "there is nothing to change");
  slice_.mode = Mode::kOverlap;
  slice_.processes = 8;
  EXPECT_EQ(outcome_of({.compute = kWholeGpu / 20}),
            "MPS cannot give each of 8 processes under 1%");
  slice_.lease = Lease{.enforced = false};
  EXPECT_EQ(outcome_of({.memory = kGiB}),
            "job has no limits to change: its scheduler gave it none");
}

}  // namespace
}  // namespace gpuslice
