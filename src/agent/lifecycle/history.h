#pragma once

#include <deque>
#include <string>

#include "agent/journal.h"
#include "protocol/status.h"

namespace gpuslice {

// The slices that ended last, oldest first. It is kept on disk, since an idle agent exits.
class History {
 public:
  static constexpr std::size_t kLength = 200;

  explicit History(std::string path);

  void add(SliceStatus slice);
  void restore() { journal_.restore(); }
  const std::deque<SliceStatus>& slices() const { return slices_; }

 private:
  void trim();
  std::string whole() const;

  std::deque<SliceStatus> slices_;
  Journal journal_;
};

}  // namespace gpuslice
