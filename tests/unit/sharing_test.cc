// Who may be on a GPU together, and how much one user may have.
#include <gtest/gtest.h>

#include "gpu_states.h"
#include "policy/reservations.h"
#include "policy/user_limits.h"

namespace gpuslice {
namespace {

const Demand kSmall{.memory = kGiB, .mode = Mode::kIsolated};

TEST(Sharing, CappedAndUncappedSlicesNeverShareAGpu) {
  for (const bool tenant_is_capped : {false, true}) {
    std::vector<GpuState> gpu_states = make_rooms({16});
    gpu_states[0].tenants.push_back({.memory = kGiB, .capped = tenant_is_capped});
    EXPECT_TRUE(
        std::holds_alternative<Plan>(place(kSmall, gpu_states, {.capped = tenant_is_capped})));
    const Placement other_kind = place(kSmall, gpu_states, {.capped = !tenant_is_capped});
    EXPECT_TRUE(std::get<Refusal>(other_kind).may_pass);
  }
}

TEST(Sharing, AStreamOfOneKindDoesNotStarveTheOther) {
  std::vector<GpuState> gpu_states = make_rooms({16});
  gpu_states[0].tenants.push_back({.id = 1, .memory = kGiB, .capped = false});
  Reservations reservations;
  reservations.assign({{"capped", kSmall, {.ticket = 1}}}, gpu_states);
  reservations.note_departure(gpu_states[0].gpu, 1);
  reservations.reserve(gpu_states);
  const Placement newcomer = place(kSmall, gpu_states, {.ticket = 2, .capped = false});
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "is kept for 'capped'",
                      std::get<Refusal>(newcomer).error.cause());
}

std::string refusal_of(const UserLimits& limits, Holdings wanted) {
  const std::optional<Error> error = over_user_limit(limits, "ada", wanted);
  return error ? error->cause() : "";
}

TEST(UserLimits, MayBeReachedButNotPassed) {
  const UserLimits limits{.memory = 8 * kGiB, .slices = 2};
  EXPECT_EQ(refusal_of(limits, {8 * kGiB, 2}), "");
  EXPECT_EQ(refusal_of(limits, {9 * kGiB, 2}),
            "user ada would have 9 GiB of GPU memory, and the limit is 8 GiB");
  EXPECT_EQ(refusal_of(limits, {8 * kGiB, 3}), "user ada would have 3 slices, and the limit is 2");
  EXPECT_EQ(refusal_of({}, {1000 * kGiB, 1000}), "");
}

TEST(UserLimits, OfTwoGroupsAreTheHigherOfEach) {
  const UserLimits both = more_generous({.memory = kGiB, .slices = 9, .run_time = 1h},
                                        {.memory = 2 * kGiB, .slices = 1});
  EXPECT_EQ(std::tuple(both.memory, both.slices), std::tuple(2 * kGiB, 9));
  EXPECT_FALSE(both.run_time);
}

TEST(Commands, ShowOtherUsersOnlyTheirProgram) {
  for (const auto& [command, shown] :
       {std::pair{"vllm", "vllm"},
        {"/opt/bin/vllm serve --api-key secret", "/opt/bin/vllm ..."},
        {"KEY=secret N=1 python a.py", "python ..."},
        {"KEY='a secret' python", "..."},
        {"KEY=$(echo secret) python", "..."},
        {R"(KEY=a\ secret python)", "..."},
        {"cat<<<secret", "cat ..."},
        {"'a title with a secret'", "..."}}) {
    EXPECT_EQ(without_arguments(command), shown);
  }
}

TEST(UserLimits, OfNoSlicesShutAUserOutButLetARunningSliceBeResized) {
  EXPECT_EQ(refusal_of({.slices = 0}, {kGiB, 1}), "user ada may not take slices here");
  EXPECT_EQ(refusal_of({.slices = 0}, {kGiB, 0}), "");
}

}  // namespace
}  // namespace gpuslice
