#include "policy/user_limits.h"

namespace gpuslice {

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
  return std::nullopt;
}

}  // namespace gpuslice
