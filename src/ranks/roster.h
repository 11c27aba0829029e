// The ranks that use one pipe directory, as files in a directory of this user's:
//
//   waiting.PID.START.N   a rank on its way in
//   inside.PID.START.N    a rank that has been admitted
//   daemon                present if ranks started the daemon, and so must stop it
//   failure               why the last attempt failed, and who has been told
//
// A rank's file counts only while that very process lives, so a kill needs no tidying, and a fork
// adds no member. The directory is removed only when empty, so whoever has a file in it can rely on
// its lock. The directory's name includes the format's version.
#pragma once

#include <optional>
#include <string>

#include "base/error.h"
#include "base/process.h"
#include "mps/daemon.h"
#include "mps/directory.h"

namespace gpuslice::ranks {

// A process may enter more than once, and each time it takes another seat.
struct Membership {
  Process process;
  unsigned number = 0;

  static Membership next();  // for this process
  static std::optional<Membership> parse(const std::string& text);
  std::string text() const;
};

struct OwnDaemon {
  std::optional<Process> process;  // nothing until it is ready
  std::string settings;
};

class Roster {
 public:
  static Roster of(const std::string& pipe_directory);
  // A pipe directory for that job alone, which is removed when its daemon stops.
  static std::string private_pipe_directory(const std::string& job);

  Roster(std::string path, std::string pipe_directory)
      : path_(std::move(path)), pipe_directory_(std::move(pipe_directory)) {}

  const std::string& path() const { return path_; }
  const std::string& pipe_directory() const { return pipe_directory_; }

  void join(const Membership& membership) const;
  bool has(const Membership& membership) const;
  // The last to leave stops the daemon, if it is the ranks' own. Doing it twice does no harm.
  void leave(const Membership& membership) const;

  // Removes what this user's other jobs left a day ago or more: the logs of a start that failed, or
  // everything, if their watchers were killed with them.
  void sweep() const;

  // The rest need the lock, which is held until the result is destroyed. Join first.
  [[nodiscard]] std::optional<mps::Directory> lock() const;

  void admit(const Membership& membership) const;
  bool anyone_inside() const;

  std::optional<OwnDaemon> own_daemon() const;
  void set_own_daemon(const std::optional<OwnDaemon>& daemon) const;
  void stop_own_daemon() const;

  // A failure is passed on, once, to each process that existed when it happened and wants the same
  // settings: those were started together. A retry, or a job that is started again, tries afresh.
  void record_failure(const Error& error, const std::string& settings) const;
  void throw_shared_failure(const std::string& settings) const;
  void forget_failure() const;

 private:
  std::string file(std::string_view name) const { return fmt::format("{}/{}", path_, name); }
  std::string file(std::string_view state, const Membership& membership) const;
  int count_living(std::string_view state, const std::optional<Membership>& except = {}) const;

  std::string path_;
  std::string pipe_directory_;
};

}  // namespace gpuslice::ranks
