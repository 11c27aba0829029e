#include "policy/eviction.h"

#include <gtest/gtest.h>

#include <bit>
#include <random>
#include <set>

#include "gpu_states.h"

namespace gpuslice {
namespace {

using SliceIds = std::set<SliceId>;

class EvictionTest : public testing::Test {
 protected:
  Tenant& add(int gibibytes, Priority priority, int gpu = 0) {
    return gpu_states_[gpu].tenants.emplace_back(Tenant{.id = ++newest_,
                                                        .memory = gibibytes * kGiB,
                                                        .priority = priority,
                                                        .suspending = {.is_possible = true}});
  }
  SliceId add_idle(int gibibytes, Milliseconds idle, int gpu = 0) {
    add(gibibytes, Priority::kNormal, gpu).suspending.idle = idle;
    return newest_;
  }

  static Demand wanting(int gibibytes, Priority priority = Priority::kNormal) {
    return {.memory = gibibytes * kGiB, .mode = Mode::kIsolated, .priority = priority};
  }

  std::optional<SliceIds> victims_for(const Demand& demand, const Policy& policy = {}) const {
    const std::optional<Eviction> eviction = make_way(demand, gpu_states_, policy);
    if (!eviction) return std::nullopt;
    SliceIds ids;
    for (const Victim& victim : eviction->victims) ids.insert(victim.id);
    return ids;
  }

  std::vector<GpuState> gpu_states_ = make_rooms({80});
  SliceId newest_ = 0;
};

TEST_F(EvictionTest, TheLongestIdleGoFirstAndNoneThatCouldBeSpared) {
  add_idle(2, 9min);
  const SliceId second = add_idle(30, 5min);
  add_idle(30, 3min);
  add(18, Priority::kLow);
  EXPECT_EQ(victims_for(wanting(20)), SliceIds{second});
}

TEST_F(EvictionTest, TheLongestIdleIsFoundOnAnyGpu) {
  gpu_states_ = make_rooms({16, 16, 16});
  add_idle(14, 1min, 0);
  const SliceId longest = add_idle(14, 3min, 1);
  add(14, Priority::kLow, 2);
  EXPECT_EQ(victims_for(wanting(14)), SliceIds{longest});
}

TEST_F(EvictionTest, NobodyGoesUnlessTheRequestThenFits) {
  add(30, Priority::kLow);
  add(30, Priority::kLow).suspending.is_possible = false;
  add(20, Priority::kHigh);
  EXPECT_EQ(victims_for(wanting(31, Priority::kHigh)), std::nullopt);
  EXPECT_EQ(victims_for(wanting(30, Priority::kLow)), std::nullopt);
  EXPECT_EQ(victims_for(wanting(30)), SliceIds{1});
}

TEST_F(EvictionTest, OfEquallyFewTheLowestPriorityGoes) {
  add(50, Priority::kNormal);
  const SliceId low = add(30, Priority::kLow).id;
  EXPECT_EQ(victims_for(wanting(20, Priority::kHigh)), SliceIds{low});
}

TEST_F(EvictionTest, AJobThatIsLeavingAlreadyCostsNothing) {
  add_idle(40, 1h);
  add(40, Priority::kHigh).suspending = {.is_under_way = true};
  EXPECT_EQ(victims_for(wanting(40)), SliceIds{});
}

TEST_F(EvictionTest, OneJobOnTwoGpusMakesRoomOnBoth) {
  gpu_states_ = make_rooms({16, 16});
  const Tenant wide = add(8, Priority::kLow, 0);
  gpu_states_[1].tenants.push_back(wide);
  add(8, Priority::kLow, 0);
  add(8, Priority::kLow, 1);
  Demand demand = wanting(8);
  demand.gpu_count = 2;
  EXPECT_EQ(victims_for(demand), SliceIds{wide.id});
}

TEST_F(EvictionTest, ABusyJobGivesATurnOnlyToOneThatIsOwedIt) {
  add(80, Priority::kNormal).suspending.has_had_its_turn = true;
  EXPECT_EQ(victims_for(wanting(80)), std::nullopt);
  EXPECT_EQ(victims_for(wanting(80, Priority::kLow), {.is_owed_a_turn = true}), std::nullopt);
  EXPECT_EQ(victims_for(wanting(80), {.is_owed_a_turn = true}), SliceIds{1});
}

TEST_F(EvictionTest, AGpuWithOnlyTheHostsMemoryTakesNoSuspendableJob) {
  gpu_states_[0].has_hosts_memory = true;
  const Placement placement = place({.memory = kGiB, .suspendable = true}, gpu_states_, {});
  ASSERT_TRUE(std::holds_alternative<Refusal>(placement));
  EXPECT_FALSE(std::get<Refusal>(placement).may_pass);
}

// Against every subset, with memory and compute both short.
TEST_F(EvictionTest, NoFewerWouldDo) {
  std::mt19937 random(1);
  const auto between = [&](int least, int most) {
    return least + static_cast<int>(random() % (most - least + 1));
  };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Tenant>& tenants = gpu_states_[0].tenants = {};
    for (int i = between(2, 8); i > 0; --i) {
      add(between(1, 10), Priority::kLow).compute = between(0, 12) * kWholeGpu / 100;
    }
    Demand demand = wanting(between(40, 80));
    const Bytes wanted_memory = demand.memory.value_or(0);
    const Compute wanted_compute = between(50, 100) * kWholeGpu / 100;
    demand.compute = wanted_compute;
    int fewest = INT32_MAX;
    for (unsigned gone = 0; gone < 1U << tenants.size(); ++gone) {
      Bytes memory = wanted_memory;
      Compute compute = wanted_compute;
      for (std::size_t i = 0; i < tenants.size(); ++i) {
        memory += (gone >> i & 1) != 0 ? 0 : tenants[i].memory;
        compute += (gone >> i & 1) != 0 ? 0 : tenants[i].compute;
      }
      if (memory <= 80 * kGiB && compute <= kWholeGpu)
        fewest = std::min(fewest, std::popcount(gone));
    }
    EXPECT_EQ(std::ssize(victims_for(demand).value_or(SliceIds{})), fewest) << trial;
  }
}

}  // namespace
}  // namespace gpuslice
