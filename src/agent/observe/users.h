#pragma once

#include <sys/types.h>

#include <map>
#include <string>

#include "agent/awaited.h"

namespace gpuslice {

// Login names. A look-up may cross a network, so it is made in the background, and remembered.
class UserNames {
 public:
  // A round waits a moment for each look-up. `wake` follows one that took longer.
  UserNames(Loop& loop, Awaited& awaited, Callback wake)
      : loop_(loop), awaited_(awaited), wake_(std::move(wake)) {}

  // Begins a look-up, unless the name is known or being asked for.
  void look_up(uid_t uid);
  bool has_answer_for(uid_t uid) const;
  std::string of(uid_t uid) const;  // the number, if it has no name or that is not known yet

 private:
  struct User {
    std::optional<std::string> name;
    Moment ask_again;
  };

  Loop& loop_;
  Awaited& awaited_;
  Callback wake_;
  std::map<uid_t, User> users_;
};

}  // namespace gpuslice
