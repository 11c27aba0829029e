#pragma once

#include <map>
#include <utility>

#include "agent/loop.h"

namespace gpuslice {

// Slow work that a round waits for, each piece for only so long, while the loop runs on.
class Awaited {
 public:
  explicit Awaited(Loop& loop) : loop_(loop) {}

  // Call the result when the work is done. After the timeout, that has no effect.
  [[nodiscard]] Callback expect(Milliseconds timeout) {
    Callback arrive = [this, id = ++last_id_] {
      if (timeouts_.erase(id) > 0 && timeouts_.empty() && next_) std::exchange(next_, nullptr)();
    };
    timeouts_.emplace(last_id_, loop_.after(timeout, arrive));
    return arrive;
  }

  // Calls `next` once nothing is awaited, which may be at once.
  void then(Callback next) {
    if (timeouts_.empty()) return next();
    next_ = std::move(next);
  }

 private:
  Loop& loop_;
  std::uint64_t last_id_ = 0;
  std::map<std::uint64_t, Watch> timeouts_;
  Callback next_;
};

}  // namespace gpuslice
