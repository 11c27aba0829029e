#pragma once

#include "cuda/stream.h"

namespace sim::cuda {

struct Node {
  enum Kind : uint8_t {
    kKernel = 0,
    kCopy = 1,
    kFill = 2,
    kHost = 3,
    kEmpty = 5,
    kAllocate = 10,
    kFree = 11,
    kValue = 12
  };

  Kind kind = kEmpty;
  Work work;
  Address address = 0;
  uint64_t size = 0;
  int gpu = 0;

  Nanos finish = 0;  // From the graph's start, with independent nodes running at once.
  bool has_dependents = false;
};

Node work_node(const Work& work);
// The address is chosen now. Memory is found for it only when the graph is launched or uploaded.
Node allocation_node(int gpu, uint64_t size);
Node free_node(Address address);

struct Graph : Object {
  ~Graph() override;
  Node& add(Node node, std::span<Node* const> dependencies);

  std::deque<Node> nodes;  // Each comes after those it depends on.
};

}  // namespace sim::cuda
