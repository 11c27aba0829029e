#include "cuda/graph.h"

#include <algorithm>

#include "cuda/kernel.h"
#include "cuda/memory.h"

namespace sim::cuda {
namespace {

auto& graph_addresses = immortal<std::set<Address>>();
auto& graph_of_node = immortal<std::unordered_map<const Node*, const Graph*>>();

const Node& find_node(const Node* handle) {
  require(graph_of_node.contains(handle));
  return at(handle);
}

struct KernelNodeParameters {
  KernelLaunch launch;
  Handle kernel;
};
struct HostNodeParameters {
  HostFunction function;
  void* data;
};
struct AllocationNodeParameters {
  PoolProperties pool;
  const void* access;
  size_t access_count, size;
  Address address;
};
struct NodeParameters {
  int type, reserved[3];
  union {
    KernelNodeParameters kernel;
    HostNodeParameters host;
    AllocationNodeParameters allocation;
    Address freed;
  };
};

Node make_node(const KernelLaunch& launch) {
  return work_node(prepare_kernel(current_context(), launch));
}

Node make_node(const KernelNodeParameters& parameters) {
  KernelLaunch launch = parameters.launch;
  if (launch.function == nullptr) launch.function = parameters.kernel;
  return make_node(launch);
}

Node make_node(const HostNodeParameters& host) {
  require(host.function != nullptr);
  return work_node(work::Host{[host] { host.function(host.data); }});
}

Node make_node(AllocationNodeParameters& parameters) {
  require(parameters.pool.type == kPinned && parameters.pool.location.type == Location::kDevice);
  Node node = allocation_node(process().gpu(parameters.pool.location.id), parameters.size);
  parameters.address = node.address;
  return node;
}

Node make_node(NodeParameters& parameters) {
  switch (parameters.type) {
    case Node::kKernel:
      return make_node(parameters.kernel);
    case Node::kHost:
      return make_node(parameters.host);
    case Node::kEmpty:
      return {};
    case Node::kAllocate:
      return make_node(parameters.allocation);
    case Node::kFree:
      return free_node(parameters.freed);
    default:
      fail(kNotSupported);
  }
}

Node make_node(const Address& freed) { return free_node(freed); }

template <typename Parameters>
Result add_node(Node** out, Handle handle, Node* const* after, size_t count,
                Parameters* parameters) {
  return report(out, [&] {
    auto& graph = find<Graph>(handle, kInvalidValue);
    require(after != nullptr || count == 0);
    for (const Node* dependency : std::span(after, count)) {
      require(graph_of_node.at(&find_node(dependency)) == &graph);
    }
    return &graph.add(make_node(at(parameters)), {after, count});
  });
}

}  // namespace

Node work_node(const Work& work) {
  if (const auto* access = std::get_if<work::Access>(&work)) {
    return {static_cast<Node::Kind>(access->node_kind), work};
  }
  if (std::holds_alternative<work::Poll>(work)) return {Node::kValue, work};
  return {std::holds_alternative<work::Host>(work) ? Node::kHost : Node::kKernel, work};
}

Node allocation_node(int gpu, uint64_t size) {
  require(size > 0);
  const Address address = address_space().reserve(size);
  graph_addresses.insert(address);
  return {.kind = Node::kAllocate, .address = address, .size = size, .gpu = gpu};
}

Node free_node(Address address) {
  require(graph_addresses.contains(address));
  return {.kind = Node::kFree, .address = address};
}

Node& Graph::add(Node node, std::span<Node* const> dependencies) {
  for (Node* dependency : dependencies) {
    dependency->has_dependents = true;
    node.finish = std::max(node.finish, dependency->finish);
  }
  if (const auto* run = std::get_if<work::Run>(&node.work)) node.finish += run->length;
  graph_of_node[&nodes.emplace_back(std::move(node))] = this;
  return nodes.back();
}

Graph::~Graph() {
  for (const Node& node : nodes) graph_of_node.erase(&node);
}

ENTRY(cuGraphCreate, 10000, (Handle * out, unsigned /*flags*/)) {
  return report(out, [] { return publish(std::make_shared<Graph>(), nullptr); });
}

ENTRY(cuGraphDestroy, 10000, (Handle graph)) { return destroy<Graph>(graph, kInvalidValue); }

ENTRY(cuGraphGetNodes, 10000, (Handle graph, const Node** out, size_t* count)) {
  return report(count, [&] {
    const auto& nodes = find<Graph>(graph, kInvalidValue).nodes;
    if (out == nullptr) return nodes.size();
    for (size_t i = 0; i < *count; ++i) out[i] = i < nodes.size() ? &nodes[i] : nullptr;
    return std::min(*count, nodes.size());
  });
}

#define NODE_ENTRY(symbol, since, Parameters)                         \
  ENTRY(symbol, since,                                                \
        (Node * *out, Handle graph, Node* const* after, size_t count, \
         std::add_pointer_t<Parameters> parameters)) {                \
    return add_node(out, graph, after, count, parameters);            \
  }

NODE_ENTRY(cuGraphAddKernelNode, 10000, const KernelLaunch)
NODE_ENTRY(cuGraphAddKernelNode_v2, 12000, const KernelNodeParameters)
NODE_ENTRY(cuGraphAddHostNode, 10000, const HostNodeParameters)
NODE_ENTRY(cuGraphAddMemAllocNode, 11040, AllocationNodeParameters)
NODE_ENTRY(cuGraphAddNode, 12020, NodeParameters)

ENTRY(cuGraphAddNode_v2, 12030,
      (Node * *out, Handle graph, Node* const* after, const void* /*edges*/, size_t count,
       NodeParameters* parameters)) {
  return add_node(out, graph, after, count, parameters);
}

ENTRY(cuGraphAddMemFreeNode, 11040,
      (Node * *out, Handle graph, Node* const* after, size_t count, Address address)) {
  return add_node(out, graph, after, count, &address);
}

ENTRY(cuGraphAddEmptyNode, 10000, (Node * *out, Handle graph, Node* const* after, size_t count)) {
  NodeParameters empty{.type = Node::kEmpty};
  return add_node(out, graph, after, count, &empty);
}

ENTRY(cuGraphNodeGetType, 10000, (const Node* node, int* out)) {
  return report(out, [&] { return find_node(node).kind; });
}

ENTRY(cuGraphMemAllocNodeGetParams, 11040, (const Node* node, AllocationNodeParameters* out)) {
  return report(out, [&] {
    require(find_node(node).kind == Node::kAllocate);
    const PoolProperties pool{kPinned, 0, {Location::kDevice, process().ordinal(node->gpu)}};
    return AllocationNodeParameters{.pool = pool, .size = node->size, .address = node->address};
  });
}

ENTRY(cuGraphMemFreeNodeGetParams, 11040, (const Node* node, Address* out)) {
  return report(out, [&] {
    require(find_node(node).kind == Node::kFree);
    return node->address;
  });
}

}  // namespace sim::cuda
