#pragma once

#include "agent/configurator.h"
#include "agent/observe/users.h"
#include "policy/user_limits.h"

namespace gpuslice {

// The limits on users that are in force.
class Limits {
 public:
  Limits(const Configurator& config, UserNames& names) : config_(config), names_(names) {}

  // Limits can be given by name, and a look-up can be slow. Until it has answered, the user's
  // limits are not known.
  bool are_known_for(uid_t uid) const {
    const auto& users = config_.governing().users;
    names_.look_up(uid);
    return users.empty() || users.contains(std::to_string(uid)) || names_.has_answer_for(uid);
  }

  // Why this user may not hold so much, if they may not.
  std::optional<Error> check(uid_t uid, Holdings wanted) const {
    if (!are_known_for(uid)) {
      return Error(Code::kUnavailable, fmt::format("the name of user {} is not known yet", uid),
                   "try again");
    }
    const Config& config = config_.governing();
    const std::string name = names_.of(uid);
    auto found = config.users.find(std::to_string(uid));
    if (found == config.users.end()) found = config.users.find(name);
    return over_user_limit(found != config.users.end() ? found->second : config.every_user, name,
                           wanted);
  }

 private:
  const Configurator& config_;
  UserNames& names_;
};

}  // namespace gpuslice
