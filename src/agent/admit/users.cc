#include "agent/admit/users.h"

#include <pwd.h>

#include <array>
#include <map>

#include "base/deadline.h"

namespace gpuslice {
namespace {

const UserLimits& limits_for(const Config& config, uid_t uid) {
  if (config.users.empty()) return config.every_user;
  auto found = config.users.find(std::to_string(uid));
  if (found == config.users.end()) found = config.users.find(user_name(uid));
  return found != config.users.end() ? found->second : config.every_user;
}

}  // namespace

std::string user_name(uid_t uid) {
  struct Known {
    std::string name;
    Deadline ask_again{0ms};
  };
  static std::map<uid_t, Known> users;
  Known& known = users[uid];
  if (known.ask_again.passed()) {
    passwd entry{};
    passwd* found = nullptr;
    std::array<char, 16384> buffer;
    getpwuid_r(uid, &entry, buffer.data(), buffer.size(), &found);
    // A directory service that is down may come back, and limits by name depend on it.
    known = found != nullptr ? Known{found->pw_name, Deadline::never()}
                             : Known{std::to_string(uid), Deadline(30s)};
  }
  return known.name;
}

std::optional<Error> over_user_limit(const Config& config, uid_t uid, Holdings wanted) {
  const UserLimits& limits = limits_for(config, uid);
  if (limits.slices == 0 && wanted.slices > 0) {
    return Error(Code::kDenied, fmt::format("user {} may not take slices here", user_name(uid)),
                 "go through the scheduler if there is one, or ask an administrator");
  }
  const auto refuse = [&](const std::string& total, const std::string& limit) {
    return Error(
        Code::kNoCapacity,
        fmt::format("user {} would have {}, and the limit is {}", user_name(uid), total, limit),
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
