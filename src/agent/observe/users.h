#pragma once

#include <sys/types.h>

#include <map>
#include <set>
#include <string>

#include "agent/awaited.h"

namespace gpuslice {

// Login names and groups. A look-up may cross a network, so it is made in the background, and
// remembered.
class UserNames {
 public:
  // A round waits a moment for each look-up. `wake` follows one that took longer.
  UserNames(Loop& loop, Awaited& awaited, Callback wake)
      : loop_(loop), awaited_(awaited), wake_(std::move(wake)) {}

  // Begins a look-up, unless the name is known or being asked for.
  void look_up(uid_t uid);
  bool has_answer_for(uid_t uid) const;
  std::string of(uid_t uid) const;  // the number, if it has no name or that is not known yet

  // The group that the kernel gave for a caller, which stands in if the user has no account.
  void note_group(uid_t uid, gid_t gid) { users_[uid].callers_group = gid; }
  // Each by its number and by its name. Null until a look-up, which this begins, has answered.
  // People join and leave groups, so an old answer is looked up again while it is still used.
  const std::set<std::string>* groups_of(uid_t uid);

 private:
  struct User {
    std::optional<std::string> name;
    Moment ask_again;
    std::optional<gid_t> callers_group;
    std::optional<std::set<std::string>> groups;
    Moment ask_again_for_groups;
    bool had_account = false;
  };

  Loop& loop_;
  Awaited& awaited_;
  Callback wake_;
  std::map<uid_t, User> users_;
};

}  // namespace gpuslice
