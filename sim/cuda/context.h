#pragma once

#include <map>
#include <set>

#include "cuda/process.h"

namespace sim::cuda {

struct Stream;
class BlockHeap;

// Never freed, so a stale handle is recognised. Like the real one, a handle may be used again.
struct Context {
  int gpu = 0;
  bool primary = false;
  unsigned flags = 0;
  int references = 0;
  uint64_t id = 0;
  // A green context has streams and events of its own. All else is its primary context's.
  Handle green = nullptr;
  Context* parent = nullptr;

  Context& owner() { return parent != nullptr ? *parent : *this; }

  // All that lasts only until the context is destroyed or reset.
  struct Resources {
    explicit Resources(int gpu) : footprint(gpu), limits_memory(gpu) {}

    Charge footprint, limits_memory;
    std::array<size_t, 7> limits{};
    std::shared_ptr<BlockHeap> heap, heap32, managed_heap;
    std::vector<std::shared_ptr<Stream>> streams;  // The legacy stream comes first.
    std::map<uint64_t, Stream*> thread_streams;    // By thread_serial().
    std::set<uint64_t> peers;                      // The IDs of the contexts that it may reach.
  };
  std::unique_ptr<Resources> live;
};

// Fails with the error that a fault or MPS has left on the process, if there is one.
void require_health(int gpu);
// The calling thread's, which must be usable.
Context& context_on_top();
inline Context& current_context() { return context_on_top().owner(); }
Context& find_context(const Context* handle);

// Names the calling thread. Unlike a thread ID it is never used again.
uint64_t thread_serial();

}  // namespace sim::cuda
