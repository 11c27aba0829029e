#include "policy/user_limits.h"

namespace gpuslice {

Holdings holdings_for(const std::vector<Grant>& grants, bool burst) {
  Holdings holdings{.slices = 1};
  for (const Grant& grant : grants) {
    holdings.memory += grant.memory;
    holdings.compute += counted_compute(grant.compute, burst);
  }
  return holdings;
}

UserLimits more_generous(const UserLimits& one, const UserLimits& other) {
  const auto higher = [&](auto limit) {
    return one.*limit && other.*limit ? std::max(one.*limit, other.*limit) : std::nullopt;
  };
  return {.memory = higher(&UserLimits::memory),
          .slices = higher(&UserLimits::slices),
          .high_priority = one.high_priority || other.high_priority,
          .compute = higher(&UserLimits::compute),
          .run_time = higher(&UserLimits::run_time)};
}

std::optional<Error> over_user_limit(const UserLimits& limits, const std::string& user,
                                     Holdings wanted) {
  if (limits.slices == 0 && wanted.slices > 0) {
    return Error(Code::kDenied, fmt::format("user {} may not take slices here", user),
                 "go through the scheduler if there is one, or ask an administrator");
  }
  const auto refuse = [&](const std::string& total, const std::string& limit) {
    return Error(Code::kNoCapacity,
                 fmt::format("user {} would have {}, and the limit is {}", user, total, limit),
                 "ask for less, or let your other jobs end first");
  };
  if (limits.memory && wanted.memory > *limits.memory) {
    return refuse(format_size(wanted.memory) + " of GPU memory", format_size(*limits.memory));
  }
  if (limits.slices && wanted.slices > *limits.slices) {
    return refuse(fmt::format("{} slices", wanted.slices), std::to_string(*limits.slices));
  }
  if (limits.compute && wanted.compute > *limits.compute) {
    return Error(
        Code::kNoCapacity,
        fmt::format("user {} would have {} of a GPU's compute, and the limit is {}", user,
                    format_compute(static_cast<Compute>(wanted.compute)),
                    format_compute(*limits.compute)),
        "give each job a smaller --compute: one with none, or with --burst, counts as 100%");
  }
  return std::nullopt;
}

}  // namespace gpuslice
