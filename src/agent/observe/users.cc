#include "agent/observe/users.h"

#include <grp.h>
#include <pwd.h>

#include <vector>

namespace gpuslice {
namespace {

constexpr Milliseconds kLookUpTimeout = 250ms;
// A directory service that is down may come back, and limits by name depend on it.
constexpr Milliseconds kTimeToAskAgain = 30s;

// Calls getpwuid_r or getgrgid_r. The entry points into `buffer`, which grows for a large group.
template <typename Entry, typename Id>
std::optional<Entry> directory_entry(int (*get)(Id, Entry*, char*, std::size_t, Entry**), Id id,
                                     std::vector<char>& buffer) {
  Entry entry{};
  Entry* found = nullptr;
  buffer.resize(16384);
  int error = 0;
  while ((error = get(id, &entry, buffer.data(), buffer.size(), &found)) == ERANGE) {
    buffer.resize(2 * buffer.size());
  }
  // ENOENT comes from a service that is configured but not running, as it may never be.
  if (error != 0 && error != ENOENT && error != ESRCH)
    throw_errno("look up", "a user's name or groups", error);
  return found != nullptr ? std::optional(entry) : std::nullopt;
}

// Empty if the user has none.
std::string login_name(uid_t uid) {
  std::vector<char> buffer;
  const auto account = directory_entry(getpwuid_r, uid, buffer);
  return account ? account->pw_name : "";
}

struct Membership {
  bool has_account = false;
  std::set<std::string> groups;
};

Membership membership_of(uid_t uid, std::optional<gid_t> callers_group) {
  std::vector<char> buffer;
  std::vector<gid_t> ids;
  const auto account = directory_entry(getpwuid_r, uid, buffer);
  if (account) {
    int count = 65536;  // Linux's NGROUPS_MAX
    ids.resize(count);
    getgrouplist(account->pw_name, account->pw_gid, ids.data(), &count);
    ids.resize(std::min<std::size_t>(count, ids.size()));
  } else if (callers_group) {
    ids = {*callers_group};
  }
  std::set<std::string> groups;
  for (const gid_t id : ids) {
    groups.insert(std::to_string(id));
    if (const auto entry = directory_entry(getgrgid_r, id, buffer)) groups.insert(entry->gr_name);
  }
  return {account.has_value(), std::move(groups)};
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

const std::set<std::string>* UserNames::groups_of(uid_t uid) {
  User& user = users_[uid];
  if (loop_.has_reached(user.ask_again_for_groups)) {
    const auto found = std::make_shared<Membership>();
    loop_.in_background(
        [uid, found, gid = user.callers_group] { *found = membership_of(uid, gid); },
        [this, &user, found](const Failure& failure) {
          user.ask_again_for_groups = loop_.in(failure ? 1s : kTimeToAskAgain);
          // An account that has vanished is more likely a directory service that is down.
          if (failure || (user.had_account && !found->has_account)) return;
          user.had_account = found->has_account;
          if (std::exchange(user.groups, found->groups) != found->groups) wake_();
        });
    user.ask_again_for_groups = Moment::max();
  }
  return user.groups ? &*user.groups : nullptr;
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
