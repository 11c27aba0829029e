#include "agent/observe/users.h"

#include <pwd.h>

#include <array>

namespace gpuslice {
namespace {

constexpr Milliseconds kLookUpTimeout = 250ms;
// A directory service that is down may come back, and limits by name depend on it.
constexpr Milliseconds kTimeToAskAgain = 30s;

// Empty if the user has none.
std::string login_name(uid_t uid) {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> buffer;
  const int error = getpwuid_r(uid, &entry, buffer.data(), buffer.size(), &found);
  if (is_shortage(error)) throw_errno("look up", "a user's name", error);
  return found != nullptr ? found->pw_name : "";
}

}  // namespace

void UserNames::look_up(uid_t uid) {
  User& user = users_[uid];
  if (!loop_.has_reached(user.ask_again)) return;
  const auto name = std::make_shared<std::string>();
  loop_.in_background([uid, name] { *name = login_name(uid); },
                      [this, &user, uid, name, arrive = awaited_.expect(kLookUpTimeout),
                       due = loop_.in(kLookUpTimeout)](const Failure& failure) {
                        if (!failure) user.name = name->empty() ? std::to_string(uid) : *name;
                        if (name->empty())
                          user.ask_again = loop_.in(failure ? 1s : kTimeToAskAgain);
                        if (loop_.has_reached(due)) wake_();
                        arrive();
                      });
  user.ask_again = Moment::max();
}

bool UserNames::has_answer_for(uid_t uid) const {
  const auto found = users_.find(uid);
  return found != users_.end() && found->second.name;
}

std::string UserNames::of(uid_t uid) const {
  const auto found = users_.find(uid);
  return (found != users_.end() ? found->second.name : std::nullopt).value_or(std::to_string(uid));
}

}  // namespace gpuslice
