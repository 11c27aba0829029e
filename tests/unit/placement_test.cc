#include "policy/placement.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "gpu_states.h"
#include "policy/time_shares.h"

namespace gpuslice {
namespace {

constexpr Fraction kQuarter{1, 4};

class PlacementTest : public testing::Test {
 protected:
  Plan admit(const Demand& demand) {
    Plan plan = std::get<Plan>(place(demand, gpu_states_, policy_));
    move_in(plan, 0, {.processes = demand.processes}, gpu_states_);
    return plan;
  }
  int gpu_for(const Demand& demand) {
    return state_of(admit(demand).grants.front().gpu, gpu_states_).index.gpu;
  }
  Refusal refusal_of(const Demand& demand) {
    return std::get<Refusal>(place(demand, gpu_states_, policy_));
  }

  std::vector<GpuState> gpu_states_ = make_rooms({16, 16});
  Policy policy_;
};

TEST_F(PlacementTest, AvoidsMixingModesBeforeItFitsBest) {
  EXPECT_EQ(gpu_for({.memory = 8 * kGiB, .mode = Mode::kIsolated}), 0);
  EXPECT_EQ(gpu_for({.memory = 4 * kGiB}), 1);
  EXPECT_EQ(gpu_for({.memory = 9 * kGiB}), 1);
  EXPECT_EQ(gpu_for({.memory = kGiB, .mode = Mode::kIsolated}), 0);
  EXPECT_EQ(admit({.memory = 5 * kGiB}).mode, Mode::kIsolated);
  EXPECT_EQ(admit({.memory = kGiB, .gpus = {"0"}, .mode = Mode::kOverlap}).mode, Mode::kOverlap);
}

Demand isolated(std::optional<Compute> percent) {
  return {.memory = kGiB,
          .compute = percent ? std::optional(*percent * 100) : std::nullopt,
          .mode = Mode::kIsolated};
}

TEST_F(PlacementTest, AJobWithNoLimitGoesWhereGuaranteesLeaveItTime) {
  EXPECT_EQ(gpu_for(isolated(50)), 0);
  EXPECT_EQ(gpu_for(isolated(50)), 0);
  EXPECT_EQ(gpu_for(isolated(std::nullopt)), 1);
  EXPECT_EQ(gpu_for(isolated(100)), 1);  // There is nowhere else.
  EXPECT_EQ(gpu_for(isolated(std::nullopt)), 0);
}

TEST_F(PlacementTest, AGuaranteeGoesWhereItStarvesNobody) {
  EXPECT_EQ(gpu_for(isolated(std::nullopt)), 0);
  EXPECT_EQ(gpu_for(isolated(60)), 0);
  EXPECT_EQ(gpu_for(isolated(40)), 1);
}

TEST_F(PlacementTest, BesideAnMpsServerOnlyHalfOfTheTimeIsPromised) {
  gpu_states_.resize(1);
  admit({.memory = kGiB});
  admit(isolated(30));
  const Refusal refusal = refusal_of(isolated(30));
  EXPECT_TRUE(refusal.may_pass);
  EXPECT_NE(refusal.error.cause().find("only 20% of its time"), std::string::npos);
  admit(isolated(20));
  EXPECT_EQ(time_in_force(3000, gpu_states_[0]), 3000);

  policy_.scheduled = true;
  admit(isolated(50));
  EXPECT_EQ(time_in_force(3000, gpu_states_[0]), 1500);
}

TEST_F(PlacementTest, NoMpsServerIsStartedBesideGuaranteesThatItWouldBreak) {
  gpu_states_.resize(1);
  admit(isolated(60));
  EXPECT_EQ(refusal_of({.memory = kGiB, .mode = Mode::kOverlap}).error.code(), Code::kMps);
  EXPECT_EQ(admit({.memory = kGiB}).mode, Mode::kIsolated);
}

TEST_F(PlacementTest, AutoIsOverlapOnlyForAFractionOfOneGpu) {
  for (const Demand& demand :
       {Demand{}, Demand{.share = Fraction{1, 1}}, Demand{.share = kQuarter, .gpu_count = 2},
        Demand{.share = kQuarter, .burst = true}}) {
    EXPECT_EQ(std::get<Plan>(place(demand, gpu_states_, policy_)).mode, Mode::kIsolated);
  }
  EXPECT_EQ(admit({.share = kQuarter}).mode, Mode::kOverlap);
}

TEST_F(PlacementTest, AShareIsNotCutFromAGpuThatAnOutsiderHasFilled) {
  gpu_states_[0].unmanaged = 14 * kGiB;
  gpu_states_[0].usable = 2 * kGiB;
  EXPECT_EQ(admit({.share = kQuarter}).grants.front().memory, 4 * kGiB);
}

TEST_F(PlacementTest, TheLastQuarterFitsAlthoughUsableMemoryHasDrifted) {
  const Demand quarter{.share = kQuarter, .gpus = {"0"}};
  for (int i = 0; i < 3; ++i) admit(quarter);
  gpu_states_[0].usable -= 40 * kMiB;
  EXPECT_EQ(admit(quarter).grants.front().memory, 4 * kGiB - 40 * kMiB);
  EXPECT_TRUE(refusal_of(quarter).may_pass);
}

TEST_F(PlacementTest, ASizeThatFitsOnlyWithoutTheMpsServerRunsIsolated) {
  for (GpuState& gpu_state : gpu_states_) gpu_state.mps_memory = 100 * kMiB;
  EXPECT_FALSE(refusal_of({.memory = 16 * kGiB, .mode = Mode::kOverlap}).may_pass);
  EXPECT_EQ(admit({.memory = 16 * kGiB}).mode, Mode::kIsolated);
}

TEST_F(PlacementTest, DrainingMemoryIsWaitedForAndNeverGranted) {
  for (GpuState& gpu_state : gpu_states_) gpu_state.draining = 10 * kGiB;
  EXPECT_TRUE(admit({.memory = 6 * kGiB}).available_now);
  EXPECT_FALSE(admit({.memory = kGiB, .gpus = {"0"}}).available_now);
}

TEST_F(PlacementTest, Gpu1IsNeverTakenForGpu11) {
  gpu_states_ = make_rooms({1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1});
  EXPECT_EQ(gpu_for({.gpus = {"11"}}), 11);
  EXPECT_EQ(gpu_for({.gpus = {"1"}}), 1);
  EXPECT_EQ(gpu_for({.gpus = {"gpu-AA"}}), 10);
  EXPECT_EQ(gpu_for({.gpus = {"22ab"}}), 2);
}

TEST_F(PlacementTest, NeverOverbooksOrChangesAnExplicitMode) {
  std::mt19937 random(7);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  gpu_states_ = make_rooms({16, 24, 80, 80});
  int granted = 0;
  for (int step = 0; step < 5000; ++step) {
    if (auto& tenants = gpu_states_[below(4)].tenants; !tenants.empty() && below(3) != 0) {
      tenants.erase(tenants.begin() + below(static_cast<int>(tenants.size())));
    }
    Demand demand{.gpu_count = 1 + below(5) / 4};
    if (below(2) == 0) demand.share = Fraction{1, 1 + below(8)};
    if (!demand.share) demand.memory = (1 + below(40)) * kGiB;
    if (!demand.share && below(2) == 0) demand.compute = 1 + below(kWholeGpu);
    if (below(2) == 0) demand.mode = below(2) == 0 ? Mode::kOverlap : Mode::kIsolated;
    if (std::holds_alternative<Refusal>(place(demand, gpu_states_, policy_))) continue;

    const Plan plan = admit(demand);
    ++granted;
    std::set<GpuUuid> gpus;
    for (const Grant& grant : plan.grants) {
      gpus.insert(grant.gpu);
      const GpuState& gpu_state = state_of(grant.gpu, gpu_states_);
      ASSERT_EQ(grant.memory, demand.memory.value_or(grant.memory));
      ASSERT_LE(gpu_state.sum(&Tenant::memory), gpu_state.usable);
      ASSERT_LE(gpu_state.sum(&Tenant::compute), kWholeGpu);
      ASSERT_TRUE(!gpu_state.taken_whole() || gpu_state.tenants.size() == 1);
    }
    ASSERT_EQ(std::ssize(gpus), demand.count());
    ASSERT_EQ(plan.mode, demand.mode.value_or(plan.mode));
  }
  EXPECT_GT(granted, 1000);
}

}  // namespace
}  // namespace gpuslice
