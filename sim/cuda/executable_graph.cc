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
  static auto& all = *new std::array<std::shared_ptr<GraphMemory>, kMaxGpus>;
  if (!all[gpu]) all[gpu] = std::make_shared<GraphMemory>(gpu);
  return all[gpu];
}

struct Executable : Object {
  Executable(const Graph& graph, uint64_t flags, int gpu)
      : auto_free((flags & kAutoFreeOnLaunch) != 0),
        charge(gpu, process().machine.get(Knob::graph_exec_memory, gpu)) {
    Nanos length = 0;
    bool only_runs = true;
    for (const Node& node : graph.nodes) {
      if (node.kind == Node::kAllocate || node.kind == Node::kFree) memory_nodes.push_back(node);
      steps.push_back(node.work);
      length = std::max(length, node.finish);
      only_runs &= std::holds_alternative<work::Run>(node.work);
    }
    if (only_runs) steps = {work::Run{length}};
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
  std::vector<Work> steps;
  std::vector<Node> memory_nodes;
};

struct InstantiateParameters {
  uint64_t flags;
  Handle upload_stream, error_node;
  int result;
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
    for (const Work& step : executable->steps) submit(*target, step);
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
