#include "agent/journal.h"

#include <fcntl.h>

#include <algorithm>

#include "agent/loop.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

namespace gpuslice {
namespace {

constexpr std::size_t kLargestFile = 256 << 20;

}  // namespace

void Journal::replay(const std::function<void(std::string_view)>& take) {
  for (const std::string& line : words(read_file(path_, kLargestFile).value_or(""), "\n")) {
    ++lines_;
    try {
      take(line);
    } catch (const Error& error) {
      log("skipping line {} of {}: {}", lines_, path_, error.what());
      is_behind_ = true;  // The next line must not be added to half a line.
    }
  }
}

void Journal::append(std::string_view line, std::size_t live) {
  is_behind_ = is_behind_ || ++lines_ > 2 * live || failure_of([&] {
                 write_all(open_file(path_, O_WRONLY | O_APPEND).get(), line, path_);
               });
  if (is_behind_) failure_of([this] { rewrite(); });
}

void Journal::replace() {
  is_behind_ = true;
  failure_of([this] { rewrite(); });
}

void Journal::restore() {
  if (is_behind_ || (lines_ > 0 && !identity_of(path_))) rewrite();
}

void Journal::rewrite() {
  const std::string text = whole_();
  replace_file(path_, text);
  lines_ = std::ranges::count(text, '\n');
  is_behind_ = false;
}

}  // namespace gpuslice
