#pragma once

#include <sys/stat.h>

#include <optional>
#include <string>

#include "base/deadline.h"
#include "base/fd.h"
#include "base/spawn.h"

namespace gpuslice::mps {

// A pipe or log directory, held open. It may be another user's, who can change its contents at any
// moment, so files are reached through the descriptor and no link in it is followed.
class Directory {
 public:
  // Nothing if it is not there. Throws unless it is a directory of the account's (without one, of
  // our own) or of root's. `role` names it in messages.
  static std::optional<Directory> find(const char* role, const std::string& path,
                                       const std::optional<Credentials>& account);
  // The same, creating it with `mode` if it is missing.
  static Directory make(const char* role, const std::string& path,
                        const std::optional<Credentials>& account, mode_t mode);

  const struct stat& status() const { return status_; }

  // Empty unless `name` is a plain file, and with an account, one of that user's own.
  Fd open(const char* name, int flags) const;
  mode_t type_of(const char* name) const;  // S_IFSOCK and so on, or 0 if it is not there
  void remove(const char* name) const;

  // Keeps out every other holder, in this process or another, until destruction. False if one
  // stayed past the deadline. Where locks cannot be had at all, there is nobody to wait for.
  bool lock(Deadline deadline);

  Directory(Directory&&) = default;
  Directory& operator=(Directory&&) = delete;
  ~Directory();

 private:
  Directory(Fd fd, const struct stat& status, const std::optional<Credentials>& account)
      : fd_(std::move(fd)), status_(status), account_(account) {}

  Fd fd_;
  Fd lock_;
  struct stat status_;
  std::optional<Credentials> account_;
};

}  // namespace gpuslice::mps
