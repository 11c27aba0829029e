// A file of lines that grows at its end, and is now and then written afresh from memory.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace gpuslice {

// Nothing that the agent does waits for a journal: a write that fails is made good by restore().
class Journal {
 public:
  // `whole` gives all that the file must say, as things stand.
  Journal(std::string path, std::function<std::string()> whole)
      : path_(std::move(path)), whole_(std::move(whole)) {}

  // Gives each line to `take`. One that `take` throws for is logged and skipped.
  void replay(const std::function<void(std::string_view)>& take);
  // After the change that it tells of has been made in memory. The file is written afresh when it
  // has over twice `live` lines.
  void append(std::string_view line, std::size_t live);
  // After any other change.
  void replace();
  // Writes it afresh if it has been removed, or lacks a line. Throws if it cannot.
  void restore();

 private:
  void rewrite();

  std::string path_;
  std::function<std::string()> whole_;
  std::size_t lines_ = 0;
  bool is_behind_ = false;
};

}  // namespace gpuslice
