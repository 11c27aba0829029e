// Instantiating and launching graphs, and the memory that their allocation nodes use.
#include <algorithm>

#include "cuda/capture.h"
#include "cuda/cost.h"
#include "cuda/kernel.h"
#include "cuda/memory.h"

namespace sim::cuda {
namespace {

constexpr uint64_t kAutoFreeOnLaunch = 0x1, kUploadNow = 0x2;

// One GPU's memory for the allocation nodes of all graphs. It shrinks only when it is trimmed.
struct GraphMemory : Heap {
  explicit GraphMemory(int gpu) : reserved(gpu) {}
  void release(Address /*address*/, uint64_t size) override { used -= round_up(size, kBlock); }

  Charge reserved;
  uint64_t used = 0, used_high = 0, reserved_high = 0;
};

const std::shared_ptr<GraphMemory>& graph_memory(int gpu) {
  static auto& all = *new std::array<std::shared_ptr<GraphMemory>, kMaxDevices>;
  if (!all[gpu]) all[gpu] = std::make_shared<GraphMemory>(gpu);
  return all[gpu];
}

std::vector<Node::Kind> kinds_in(const Graph& graph) {
  std::vector<Node::Kind> kinds(graph.nodes.size());
  std::ranges::transform(graph.nodes, kinds.begin(), &Node::kind);
  return kinds;
}

// Unless a node has to wait, the kernels become one run, as long as the longest path. What the
// nodes do to memory comes ahead of it, in their order.
std::vector<Work> steps_of(const Graph& graph) {
  std::vector<Work> in_turn, effects;
  Nanos length = 0;
  bool waits = false;
  for (const Node& node : graph.nodes) {
    in_turn.push_back(node.work);
    length = std::max(length, node.finish);
    if (const auto* run = std::get_if<work::Run>(&node.work)) {
      // An unknown kernel makes all that came before it forgotten, so two in a row are as one.
      const bool repeats = !effects.empty() && std::holds_alternative<work::Run>(effects.back());
      if (run->unknown && !repeats) effects.emplace_back(work::Run{.unknown = true});
    } else if (std::holds_alternative<work::Access>(node.work)) {
      effects.push_back(node.work);
    } else {
      waits = true;
    }
  }
  effects.emplace_back(work::Run{length});
  return waits ? in_turn : effects;
}

struct Executable : Object {
  Executable(const Graph& graph, uint64_t flags, int gpu)
      : auto_free((flags & kAutoFreeOnLaunch) != 0),
        charge(gpu, process().machine.get(Knob::graph_exec_memory, gpu)),
        kinds(kinds_in(graph)),
        steps(steps_of(graph)) {
    for (const Node& node : graph.nodes) {
      if (node.kind == Node::kAllocate || node.kind == Node::kFree) memory_nodes.push_back(node);
    }
  }

  // Reserves the most that a launch needs at any one time.
  void upload() const {
    std::map<int, uint64_t> needed;
    std::map<Address, const Node*> made;
    for (const Node& node : memory_nodes) {
      if (node.kind == Node::kFree) {
        if (const auto own = made.extract(node.address)) {
          needed[own.mapped()->gpu] -= round_up(own.mapped()->size, kBlock);
        }
      } else if (find_allocation(node.address) == nullptr) {
        made[node.address] = &node;
        GraphMemory& memory = *graph_memory(node.gpu);
        const uint64_t peak = memory.used + (needed[node.gpu] += round_up(node.size, kBlock));
        memory.reserved.resize(std::max(memory.reserved.bytes(), round_up(peak, kPoolChunk)));
        memory.reserved_high = std::max(memory.reserved_high, memory.reserved.bytes());
      }
    }
  }

  void allocate_and_free() const {
    for (const Node& node : memory_nodes) {
      if (node.kind != Node::kAllocate || find_allocation(node.address) == nullptr) continue;
      require(auto_free);
      free_allocation(node.address);
    }
    upload();
    for (const Node& node : memory_nodes) {
      if (node.kind == Node::kFree) {
        free_allocation(node.address);
        continue;
      }
      const auto& memory = graph_memory(node.gpu);
      memory->used += round_up(node.size, kBlock);
      memory->used_high = std::max(memory->used_high, memory->used);
      add_allocation(node.address,
                     {Allocation::kStreamOrdered, node.gpu, node.size, memory, nullptr});
    }
  }

  bool auto_free;
  Charge charge;
  std::vector<Node::Kind> kinds;
  std::vector<Work> steps;
  std::vector<Node> memory_nodes;
};

struct InstantiateParameters {
  uint64_t flags;
  Handle upload_stream, error_node;
  int result;
};

struct UpdateOutcome {
  int result;
  Handle error_node, error_from_node;
};

}  // namespace

ENTRY(cuGraphInstantiateWithFlags, 11040, (Handle * out, Handle graph, uint64_t flags)) {
  return report(out, [&] {
    Context& context = current_context();
    const auto executable =
        std::make_shared<Executable>(find<Graph>(graph, kInvalidValue), flags, context.gpu);
    if ((flags & kUploadNow) != 0) executable->upload();
    return publish(executable, &context);
  });
}
ENTRY(cuGraphInstantiate, 10000, (Handle * out, Handle graph, Handle*, char*, size_t)) {
  return cuGraphInstantiateWithFlags(out, graph, 0);
}
ENTRY(cuGraphInstantiate_v2, 11000, (Handle * out, Handle graph, Handle*, char*, size_t)) {
  return cuGraphInstantiateWithFlags(out, graph, 0);
}

ENTRY(cuGraphInstantiateWithParams, 12000,
      (Handle * out, Handle graph, InstantiateParameters* parameters)) {
  if (parameters == nullptr) return kInvalidValue;
  const Result result = cuGraphInstantiateWithFlags(out, graph, parameters->flags);
  parameters->error_node = nullptr;
  parameters->result = result == kSuccess ? 0 : 1;
  return result;
}
ENTRY(cuGraphInstantiateWithParams_ptsz, 12000,
      (Handle * out, Handle graph, InstantiateParameters* parameters)) {
  return cuGraphInstantiateWithParams(out, graph, parameters);
}

// Two graphs are taken to have one shape if their nodes are of the same kinds, in the same order.
ENTRY(cuGraphExecUpdate_v2, 12000, (Handle handle, Handle source, UpdateOutcome* out)) {
  return call([&] {
    enum Outcome : uint8_t { kUpdated = 0, kTopologyChanged = 2, kUnsupportedNode = 6 };
    auto& executable = find<Executable>(handle, kInvalidValue);
    const auto& graph = find<Graph>(source, kInvalidValue);
    at(out) = {kinds_in(graph) != executable.kinds ? kTopologyChanged
               : executable.memory_nodes.empty()   ? kUpdated
                                                   : kUnsupportedNode};
    require(out->result == kUpdated, kUpdateFailed);
    executable.steps = steps_of(graph);
  });
}

ENTRY(cuGraphExecDestroy, 10000, (Handle executable)) {
  return destroy<Executable>(executable, kInvalidValue);
}

STREAM_ENTRY(cuGraphUpload, 11010, 11010, (Handle executable, Handle stream),
             (executable, stream)) {
  return call([&] {
    find_stream(stream);
    find<Executable>(executable, kInvalidValue).upload();
  });
}

STREAM_ENTRY(cuGraphLaunch, 10000, 10000, (Handle handle, Handle stream), (handle, stream)) {
  return call([&] {
    spend(cost::kLaunch);
    const auto target = find_stream(stream).shared_from_this();
    const auto executable = share<Executable>(handle, kInvalidValue);
    if (capturing_graph(*target) != nullptr) invalidate(*target->capture, kCaptureUnsupported);
    executable->allocate_and_free();
    count_launch(target->gpu);
    // A copy, since a full stream lets other threads in, which might update the graph.
    for (const Work& step : std::vector(executable->steps)) submit(*target, step);
  });
}

ENTRY(cuDeviceGraphMemTrim, 11040, (int ordinal)) {
  return call([&] {
    GraphMemory& memory = *graph_memory(process().gpu(ordinal));
    memory.reserved.shrink_to(round_up(memory.used, kPoolChunk));
  });
}

ENTRY(cuDeviceGetGraphMemAttribute, 11040, (int ordinal, unsigned which, uint64_t* out)) {
  return report(out, [&] {
    const GraphMemory& memory = *graph_memory(process().gpu(ordinal));
    const std::array values = {memory.used, memory.used_high, memory.reserved.bytes(),
                               memory.reserved_high};
    require(which < values.size());
    return values[which];
  });
}

}  // namespace sim::cuda
