// Which of a batch's commands have succeeded, for --resume. It is a file beside their logs.
//
// A command is known by its text, and by how many equal ones came before it. So lines can be added,
// removed and moved between one run and the next.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "base/fd.h"
#include "cli/batch/file.h"

namespace gpuslice::cli {

class BatchRecord {
 public:
  using Key = std::string;
  static constexpr const char* kFile = "/.record";

  // What an earlier run left: commands that succeeded, and those whose end it did not see.
  struct Earlier {
    bool has_succeeded = false;
    std::string slice;
  };
  using Past = std::map<Key, Earlier>;

  // Throws if the batch that writes there is still running, or is of a later release.
  static Past read(const std::string& log_directory);

  // Whether the run that logged there started any of `lines`, or knew it to have succeeded.
  static bool mentions_any(const std::string& log_directory, std::span<const BatchLine> lines);

  // It changes nothing until a command starts or ends. From then on, it stands for `past` too.
  BatchRecord(const std::string& log_directory, Past past);
  BatchRecord(const BatchRecord&) = delete;
  ~BatchRecord();

  Key key_for(const std::string& command);  // once for each line, in their order
  std::optional<Earlier> earlier(const Key& key) const;

  // What cannot be written is tried again with the next, and problem() then says why.
  void note_start(const Key& key, const std::string& slice);
  void note_end(const Key& key, bool has_succeeded);
  const std::string& problem() const { return problem_; }

 private:
  void write(const std::string& line);

  const std::string path_;
  const Past past_;
  Fd file_;
  std::map<std::uint64_t, std::size_t> times_seen_;
  std::string unwritten_;
  std::string problem_;
};

}  // namespace gpuslice::cli
