#pragma once

#include <deque>
#include <string>

#include "protocol/status.h"

namespace gpuslice {

// The slices that ended last, oldest first. It is kept on disk, since an idle agent exits.
class History {
 public:
  static constexpr std::size_t kLength = 200;

  explicit History(std::string path);

  void add(SliceStatus slice);
  const std::deque<SliceStatus>& slices() const { return slices_; }

 private:
  void trim();
  void store_last();

  std::string path_;
  std::deque<SliceStatus> slices_;
  std::size_t lines_ = 0;
};

}  // namespace gpuslice
