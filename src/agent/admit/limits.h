#pragma once

#include "agent/configurator.h"
#include "agent/observe/users.h"
#include "policy/user_limits.h"

namespace gpuslice {

// The limits on users that are in force.
class Limits {
 public:
  Limits(const Configurator& config, UserNames& names) : config_(config), names_(names) {}

  // Limits can be given by name or group, and a look-up can be slow. Until it has answered, the
  // user's limits are not known. Their own entry comes first, then their groups', then everybody's.
  std::optional<UserLimits> of(uid_t uid) const {
    const Config& config = config_.governing();
    names_.look_up(uid);
    for (const std::string& key : {std::to_string(uid), names_.of(uid)}) {
      if (config.users.contains(key)) return config.users.at(key);
    }
    if (!config.users.empty() && !names_.has_answer_for(uid)) return std::nullopt;
    if (config.groups.empty()) return config.every_user;
    const std::set<std::string>* groups = names_.groups_of(uid);
    if (groups == nullptr) return std::nullopt;
    std::optional<UserLimits> best;
    for (const auto& [group, limits] : config.groups) {
      if (groups->contains(group)) best = more_generous(best.value_or(limits), limits);
    }
    return best.value_or(config.every_user);
  }
  bool are_known_for(uid_t uid) const { return of(uid).has_value(); }

  // Why this user may not hold so much, if they may not.
  std::optional<Error> check(uid_t uid, Holdings wanted) const {
    if (const auto limits = of(uid)) return over_user_limit(*limits, names_.of(uid), wanted);
    return Error(Code::kUnavailable, fmt::format("the name of user {} is not known yet", uid),
                 "try again");
  }

 private:
  const Configurator& config_;
  UserNames& names_;
};

}  // namespace gpuslice
