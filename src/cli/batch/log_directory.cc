#include "cli/batch/log_directory.h"

#include <sys/stat.h>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "cli/batch/record.h"

namespace gpuslice::cli {

LogDirectory::LogDirectory(const std::optional<std::string>& given, const std::string& stem)
    : path_(given.value_or(stem + "-logs")) {
  if (given && given->find('/') != std::string::npos) make_parents();
  for (int i = 2; !(is_new_ = mkdir(path_.c_str(), 0777) == 0); ++i) {
    if (errno != EEXIST) fail();
    if (given) break;
    path_ = fmt::format("{}-logs.{}", stem, i);
  }
  if (access((path_ + "/.").c_str(), W_OK | X_OK) != 0) fail();
}

LogDirectory::~LogDirectory() {
  if (is_new_) rmdir(path_.c_str());
}

void LogDirectory::make_parents() {
  while (path_.size() > 1 && path_.ends_with('/')) path_.pop_back();
  for (std::size_t end = 0; (end = path_.find('/', end + 1)) != std::string::npos;) {
    mkdir(path_.substr(0, end).c_str(), 0777);
  }
}

void LogDirectory::fail() const {
  throw Error(Code::kSystem,
              fmt::format("cannot write logs in {}: {}", path_, describe_errno(errno)),
              "name another directory with --logs");
}

std::optional<std::string> latest_logs(const std::string& stem, std::span<const BatchLine> lines) {
  std::vector<std::tuple<std::time_t, long, std::string>> found;
  const std::string first = stem + "-logs";
  for (const std::string& name : list_directory(".")) {
    const bool is_ours = name == first || (name.starts_with(first + ".") &&
                                           parse_integer<int>(name.substr(first.size() + 1)));
    const auto record = is_ours ? status_of(name + BatchRecord::kFile) : std::nullopt;
    if (!record || record->st_size == 0) continue;
    found.emplace_back(record->st_mtim.tv_sec, record->st_mtim.tv_nsec, name);
  }
  if (found.empty()) return std::nullopt;
  std::ranges::sort(found, std::greater());
  for (const auto& [seconds, nanoseconds, name] : found) {
    if (BatchRecord::mentions_any(name, lines)) return name;
  }
  return std::get<std::string>(found.front());
}

}  // namespace gpuslice::cli
