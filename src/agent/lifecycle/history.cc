#include "agent/lifecycle/history.h"

#include <fcntl.h>

#include <map>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "protocol/json.h"

namespace gpuslice {
namespace {

std::string line_for(const SliceStatus& slice) {
  return protocol::encode(protocol::HistoryRecord{slice});
}

}  // namespace

History::History(std::string path) : path_(std::move(path)) {
  for (const std::string& line : words(read_file(path_, 16 << 20).value_or(""), "\n")) {
    ++lines_;
    try {
      slices_.push_back(protocol::decode<protocol::HistoryRecord>(line).slice);
    } catch (const Error& error) {
      log("skipping line {} of {}: {}", lines_, path_, error.what());
    }
    trim();
  }
  if (lines_ > slices_.size()) {
    lines_ = 2 * kLength;  // Rewrite it, so as not to append to half a line.
  }
}

void History::add(SliceStatus slice) {
  slices_.push_back(std::move(slice));
  trim();
  try {
    store_last();
  } catch (const Error& error) {
    log("{}", error.what());
  }
}

// At the expense of the user who has most, so that one batch does not erase everybody's.
void History::trim() {
  if (slices_.size() <= kLength) return;
  std::map<std::string_view, std::size_t> counts;
  for (const SliceStatus& slice : slices_) ++counts[slice.user];
  slices_.erase(std::max_element(
      slices_.begin(), slices_.end(),
      [&](const SliceStatus& a, const SliceStatus& b) { return counts[a.user] < counts[b.user]; }));
}

void History::store_last() {
  if (++lines_ <= 2 * kLength) {
    return write_all(open_file(path_, O_WRONLY | O_CREAT | O_APPEND).get(),
                     line_for(slices_.back()), path_);
  }
  std::string text;
  for (const SliceStatus& slice : slices_) text += line_for(slice);
  replace_file(path_, text);
  lines_ = slices_.size();
}

}  // namespace gpuslice
