#include "policy/residue.h"

#include <gtest/gtest.h>

#include "policy/steady.h"

namespace gpuslice {
namespace {

class ResidueTest : public testing::Test {
 protected:
  void observe_for(Milliseconds length, Bytes unexplained) {
    for (const auto end = now_ + length; now_ <= end; now_ += 500ms) {
      residue_.observe(unexplained, 0, now_);
    }
  }

  Residue residue_;
  Clock::time_point now_ = Clock::time_point() + 1h;
};

TEST_F(ResidueTest, IsBelievedOnlyOnceItHasLastedAndForgottenAtOnce) {
  observe_for(2s, kGiB);
  EXPECT_EQ(residue_.passing(), kGiB);
  observe_for(1s, 3 * kGiB);
  EXPECT_EQ(residue_.lasting(), kGiB);
  EXPECT_EQ(residue_.passing(), 2 * kGiB);
  observe_for(0s, kMiB);
  EXPECT_EQ(residue_.lasting(), kMiB);
  EXPECT_EQ(residue_.passing(), 0);
}

TEST_F(ResidueTest, OfOneJobAfterAnotherIsDoubtedLonger) {
  for (int job = 0; job < 8; ++job) {
    residue_.expect_release(now_);
    observe_for(1s, kGiB);
  }
  EXPECT_EQ(residue_.lasting(), 0);
  now_ += 1h;
  observe_for(0s, kGiB);
  EXPECT_EQ(residue_.lasting(), 0);
  for (int job = 0; job < 12; ++job) {
    residue_.expect_release(now_);
    observe_for(1s, kGiB);
  }
  EXPECT_EQ(residue_.lasting(), kGiB);
}

TEST_F(ResidueTest, OfALiveProcessIsBelievedAtOnce) {
  residue_.observe(3 * kGiB, kGiB, now_);
  EXPECT_EQ(residue_.lasting(), kGiB);
  EXPECT_EQ(residue_.draining(), 2 * kGiB);
}

TEST_F(ResidueTest, ThatAChargeMayHideCountsAsDrainingOnlySoonAfterARelease) {
  residue_.bound(kGiB);
  observe_for(0s, 0);
  EXPECT_EQ(residue_.draining(), 0);
  residue_.expect_release(now_);
  residue_.bound(kGiB);
  observe_for(0s, 0);
  EXPECT_EQ(residue_.draining(), kGiB);
  observe_for(Residue::kLongestDrain, 0);
  EXPECT_EQ(residue_.draining(), 0);
}

TEST_F(ResidueTest, OnceSeenToHaveDrainedIsNotBroughtBackByALaterCharge) {
  residue_.expect_release(now_);
  for (const Bytes at_most : {kGiB, Bytes{0}, 4 * kGiB}) {
    residue_.bound(at_most);
    observe_for(0s, 0);
  }
  EXPECT_EQ(residue_.draining(), 0);
}

TEST_F(ResidueTest, IsInDoubtWhenTheAgentHasJustStarted) {
  residue_ = Residue(now_);
  residue_.bound(kGiB);
  observe_for(0s, 0);
  EXPECT_EQ(residue_.draining(), kGiB);
}

TEST_F(ResidueTest, IsNotExplainedAwayIfItWasThereBeforeOrIsListed) {
  EXPECT_EQ(residue_.beyond_slack(3 * kGiB, 2 * kGiB, 0), kGiB);
  EXPECT_EQ(residue_.beyond_slack(3 * kGiB, 2 * kGiB, 2 * kGiB), 2 * kGiB);
  observe_for(4s, 3 * kGiB);
  EXPECT_EQ(residue_.beyond_slack(3 * kGiB, 2 * kGiB, 0), 3 * kGiB);
}

TEST(SteadyCharge, RisesOnlyWhenTheDriverHasHadItsTimeAndFallsAtOnce) {
  constexpr Milliseconds kTime = SteadyCharge::kTimeToAllocate;
  const Clock::time_point start;
  SteadyCharge charge;
  EXPECT_EQ(charge.observe(kGiB, start), 0);
  EXPECT_EQ(charge.observe(3 * kGiB, start + kTime - 1ms), 0);
  EXPECT_EQ(charge.observe(3 * kGiB, start + kTime), kGiB);
  EXPECT_EQ(charge.observe(3 * kGiB, start + 2 * kTime), 3 * kGiB);
  EXPECT_EQ(charge.observe(2 * kGiB, start + 2 * kTime + 1ms), 2 * kGiB);
  EXPECT_EQ(charge.observe(3 * kGiB, start + 2 * kTime + 2ms), 2 * kGiB);
}

TEST(SteadyCharge, SeesThroughAFreeAndANewAllocationBetweenTwoLooks) {
  const Clock::time_point start;
  SteadyCharge charge;
  charge.observe(3 * kGiB, start, 3 * kGiB);
  EXPECT_EQ(charge.observe(3 * kGiB, start + 1s, 5 * kGiB), kGiB);
  EXPECT_EQ(charge.observe(3 * kGiB, start + 2s, 5 * kGiB), 3 * kGiB);
}

TEST(SteadyCharge, DoesNotTakeALongGapForProofOfANewCharge) {
  SteadyCharge charge;
  charge.observe(0, {});
  EXPECT_EQ(charge.observe(kGiB, Clock::time_point() + 1h), 0);
}

}  // namespace
}  // namespace gpuslice
