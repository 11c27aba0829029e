#include "agent/lifecycle/history.h"

#include <map>

#include "protocol/json.h"

namespace gpuslice {
namespace {

std::string line_for(const SliceStatus& slice) {
  return protocol::encode(protocol::HistoryRecord{slice});
}

}  // namespace

History::History(std::string path) : journal_(std::move(path), [this] { return whole(); }) {
  journal_.replay([this](std::string_view line) {
    slices_.push_back(protocol::decode<protocol::HistoryRecord>(line).slice);
    trim();
  });
}

void History::add(SliceStatus slice) {
  const std::string line = line_for(slice);
  slices_.push_back(std::move(slice));
  trim();
  journal_.append(line, kLength);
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

std::string History::whole() const {
  std::string text;
  for (const SliceStatus& slice : slices_) text += line_for(slice);
  return text;
}

}  // namespace gpuslice
