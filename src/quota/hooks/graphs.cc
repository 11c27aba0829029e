// Graphs. The driver backs their allocation nodes from one reservoir on each GPU, when a graph is
// uploaded or launched, and keeps that memory until it is trimmed.

#include "quota/hooks/launch.h"
#include "quota/table.h"

namespace gpuslice::quota {

// The driver reuses memory within a graph as it sees fit, so only bounds are known.
struct GraphNeeds {
  struct OnGpu {
    std::uint64_t sum;
    std::uint64_t sum_in_blocks;
    std::uint64_t largest;
    std::uint64_t freed;

    std::uint64_t least() const { return round_up(std::max(largest, minus(sum, freed)), kBlock); }
    std::uint64_t most() const { return round_up(sum_in_blocks, kReservoirStep); }
  };
  std::array<OnGpu, ledger::kMaxGpus> gpus;  // by CUDA ordinal
};

namespace {

struct GraphAllocation {
  Gpu* gpu;
  std::uint64_t bytes;
};

template <typename Visit>
void for_each_node(CUgraph graph, Visit& visit) {
  std::size_t count = 0;
  if (REAL(cuGraphGetNodes)(graph, nullptr, &count) != CUDA_SUCCESS || count == 0) return;
  Buffer<CUgraphNode> nodes(count);
  if (nodes.empty() || REAL(cuGraphGetNodes)(graph, nodes.begin(), &count) != CUDA_SUCCESS) return;
  nodes.truncate(count);
  for (CUgraphNode node : nodes) {
    CUgraphNodeType type{};
    CUgraph child = nullptr;
    if (REAL(cuGraphNodeGetType)(node, &type) != CUDA_SUCCESS) continue;
    if (type != CU_GRAPH_NODE_TYPE_GRAPH) {
      visit(node, type);
    } else if (REAL(cuGraphChildGraphNodeGetGraph)(node, &child) == CUDA_SUCCESS) {
      for_each_node(child, visit);
    }
  }
}

// Nothing, if the graph allocates nothing.
std::optional<GraphNeeds> survey(Process& process, CUgraph graph) {
  GraphNeeds needs{};
  Table<GraphAllocation> allocations;
  auto note_allocation = [&](CUgraphNode node, CUgraphNodeType type) {
    CUDA_MEM_ALLOC_NODE_PARAMS request{};
    if (type != CU_GRAPH_NODE_TYPE_MEM_ALLOC ||
        REAL(cuGraphMemAllocNodeGetParams)(node, &request) != CUDA_SUCCESS) {
      return;
    }
    Gpu* gpu = process.gpu(request.poolProps.location);
    if (gpu == nullptr) return;
    GraphNeeds::OnGpu& need = needs.gpus[gpu->device()];
    need.sum = plus(need.sum, request.bytesize);
    need.sum_in_blocks = plus(need.sum_in_blocks, round_up(request.bytesize, kBlock));
    need.largest = std::max<std::uint64_t>(need.largest, request.bytesize);
    // Allocations whose lives do not overlap may have the same address.
    if (GraphAllocation* record = allocations.obtain(request.dptr)) {
      *record = {gpu, plus(record->bytes, request.bytesize)};
    }
  };
  for_each_node(graph, note_allocation);
  if (allocations.size() == 0) return std::nullopt;

  auto note_free = [&](CUgraphNode node, CUgraphNodeType type) {
    CUdeviceptr address = 0;
    GraphAllocation freed{};
    if (type == CU_GRAPH_NODE_TYPE_MEM_FREE &&
        REAL(cuGraphMemFreeNodeGetParams)(node, &address) == CUDA_SUCCESS &&
        allocations.take(address, freed)) {
      needs.gpus[freed.gpu->device()].freed += freed.bytes;
    }
  };
  for_each_node(graph, note_free);
  return needs;
}

// Reserves what a reservoir may grow by around one driver call, and settles up after it.
class Growth {
 public:
  Growth(Process& process, const GraphNeeds& needs) : process_(process), needs_(needs) {}

  // After success, settle() must follow.
  CUresult reserve() {
    const Locked locked(process_.lock);
    std::array<std::uint64_t, ledger::kMaxGpus> reservations{};
    for (Gpu& gpu : process_.gpus()) {
      const GraphNeeds::OnGpu& need = needs_.gpus[gpu.device()];
      if (need.sum == 0) continue;
      // At worst, none of what the reservoir holds can be reused. This may measure, so it comes
      // before the reservation, which is not in NVML's figure and would hide as much overhead.
      is_safe_ = plus(gpu.job_total(), need.most()) <= gpu.shown_size() && is_safe_;
      const std::uint64_t held = gpu.graph_memory().charged;
      const std::uint64_t most = minus(need.most(), held);
      const std::uint64_t least = minus(need.least(), held);
      std::uint64_t& reserved = reservations[gpu.device()];
      if (most == 0 || gpu.top_up(most)) {
        reserved = most;
      } else if (least == 0 || gpu.reserve(least)) {
        reserved = least;
      } else {
        for (Gpu& other : process_.gpus()) other.refund(reservations[other.device()]);
        return gpu.refuse(least, " for a graph");
      }
    }
    for (Gpu& gpu : process_.gpus()) {
      growth_[gpu.device()] = gpu.graph_memory().expect(reservations[gpu.device()]);
      gpu.begin_call();
    }
    return CUDA_SUCCESS;
  }

  // Whether the graph fits however the driver lays it out.
  bool is_safe() const { return is_safe_; }

  // Returns the GPU whose cap has been broken, if any.
  Gpu* settle(CUresult result) {
    const Locked locked(process_.lock);
    Gpu* broken = nullptr;
    for (Gpu& gpu : process_.gpus()) {
      gpu.end_call();
      if (needs_.gpus[gpu.device()].sum == 0) continue;
      if (!gpu.settle(gpu.graph_memory(), growth_[gpu.device()], result)) broken = &gpu;
    }
    return broken;
  }

  CUresult give_back(Gpu& gpu) {
    REAL(cuDeviceGraphMemTrim)(gpu.device());
    const Locked locked(process_.lock);
    gpu.refresh(gpu.graph_memory());
    return gpu.refuse(needs_.gpus[gpu.device()].sum, " for a graph");
  }

 private:
  Process& process_;
  const GraphNeeds& needs_;
  std::array<Reservoir::Growth, ledger::kMaxGpus> growth_{};
  bool is_safe_ = true;
};

std::optional<GraphNeeds> needs_of(Process& process, CUgraphExec graph) {
  const Locked locked(process.lock);
  GraphNeeds** record = process.graphs.find(key_of(graph));
  return record != nullptr && *record != nullptr ? std::optional(**record) : std::nullopt;
}

enum class Action { kUpload, kLaunch };

template <typename Call>
[[gnu::noinline]] CUresult run_with_memory(Process& process, CUgraphExec graph, CUstream stream,
                                           Action action, Call call) {
  const std::optional<GraphNeeds> needs = needs_of(process, graph);
  if (!needs || is_capturing(stream)) return call();
  Growth growth(process, *needs);
  if (const CUresult error = growth.reserve()) return error;

  // A launch cannot be taken back. An upload takes the same memory, and runs nothing.
  const bool rehearse = action == Action::kLaunch && !growth.is_safe();
  const CUresult result = rehearse ? REAL(cuGraphUpload)(graph, stream) : call();
  Gpu* broken = growth.settle(result);
  if (broken != nullptr && (rehearse || action == Action::kUpload)) {
    return growth.give_back(*broken);
  }
  if (!rehearse || result != CUDA_SUCCESS) return result;
  const CUresult launched = call();
  process.locked([&] {
    for (Gpu& gpu : process.gpus()) gpu.refresh_reservoirs();
  });
  return launched;
}

template <auto& kReal, Action kAction, Twin kTwin>
CUresult run(CUgraphExec graph, CUstream stream) {
  static constexpr auto kGraph = [](CUgraphExec handle, CUstream target) {
    return pace::Work{target, handle, 1};
  };
  const auto call = [=] {
    return kAction == Action::kLaunch ? launch<kReal, kGraph, kTwin>(graph, stream)
                                      : kReal.load()(graph, stream);
  };
  Process* process = Process::running();
  if (process == nullptr || !process->has_graph_memory.load(std::memory_order_relaxed)) [[likely]]
    return call();
  return run_with_memory(*process, graph, spell_out(stream, kTwin), kAction, call);
}

// Also forgets an earlier graph that had this handle and ended with its context.
void remember(Process& process, CUgraphExec graph, const std::optional<GraphNeeds>& needs) {
  const Locked locked(process.lock);
  if (GraphNeeds* earlier = nullptr; process.graphs.take(key_of(graph), earlier))
    deallocate(earlier);
  if (!needs) return;
  if (GraphNeeds** record = process.graphs.obtain(key_of(graph)))
    *record = make<GraphNeeds>(*needs);
  process.has_graph_memory = true;
}

template <typename Instantiate>
CUresult instantiate_charged(CUgraphExec* executable, CUgraph graph, bool uploads,
                             Instantiate instantiate) {
  return with_process(instantiate, [&](Process& process) {
    const auto undo = [=] { REAL(cuGraphExecDestroy)(std::exchange(*executable, nullptr)); };
    const std::optional<GraphNeeds> needs =
        graph != nullptr ? survey(process, graph) : std::nullopt;
    const auto make = [&] {
      if (!needs || !uploads) return instantiate();
      Growth growth(process, *needs);
      if (const CUresult error = growth.reserve()) return error;
      const CUresult result = instantiate();
      Gpu* broken = growth.settle(result);
      if (result != CUDA_SUCCESS || broken == nullptr) return result;
      undo();
      return growth.give_back(*broken);
    };
    const auto made = [=] { return Code{key_of(*executable), current_handle()}; };
    if (const CUresult error = admit_overhead(process, " for a graph", make, made, undo)) {
      return error;
    }
    remember(process, *executable, needs);
    return CUDA_SUCCESS;
  });
}

template <typename Instantiate>
CUresult instantiate_with(CUgraphExec* executable, CUgraph graph,
                          CUDA_GRAPH_INSTANTIATE_PARAMS* parameters, Instantiate instantiate) {
  const bool uploads =
      parameters != nullptr && (parameters->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) != 0;
  const CUresult result = instantiate_charged(executable, graph, uploads, instantiate);
  if (uploads && result == CUDA_ERROR_OUT_OF_MEMORY) {
    parameters->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
  }
  return result;
}

}  // namespace
}  // namespace gpuslice::quota

using namespace gpuslice::quota;

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, CUgraphNode* culprit, char* log,
                            size_t size) {
  return instantiate_charged(executable, graph, false, [=] {
    return REAL(cuGraphInstantiate)(executable, graph, culprit, log, size);
  });
}

CUresult cuGraphInstantiate_v2(CUgraphExec* executable, CUgraph graph, CUgraphNode* culprit,
                               char* log, size_t size) {
  return instantiate_charged(executable, graph, false, [=] {
    return REAL(cuGraphInstantiate_v2)(executable, graph, culprit, log, size);
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long flags) {
  return instantiate_charged(executable, graph, false, [=] {
    return REAL(cuGraphInstantiateWithFlags)(executable, graph, flags);
  });
}

CUresult cuGraphInstantiateWithParams(CUgraphExec* executable, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS* parameters) {
  return instantiate_with(executable, graph, parameters, [=] {
    return REAL(cuGraphInstantiateWithParams)(executable, graph, parameters);
  });
}

CUresult cuGraphInstantiateWithParams_ptsz(CUgraphExec* executable, CUgraph graph,
                                           CUDA_GRAPH_INSTANTIATE_PARAMS* parameters) {
  return instantiate_with(executable, graph, parameters, [=] {
    return REAL(cuGraphInstantiateWithParams_ptsz)(executable, graph, parameters);
  });
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  Process* process = Process::running();
  if (process != nullptr) {
    remember(*process, graph, std::nullopt);
    process->forget_code(key_of(graph));
  }
  const CUresult result = REAL(cuGraphExecDestroy)(graph);
  if (process != nullptr) process->expect_overhead();
  return result;
}

CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) {
  return run<REAL_ADDRESS(cuGraphUpload), Action::kUpload, Twin::kLegacy>(graph, stream);
}

CUresult cuGraphUpload_ptsz(CUgraphExec graph, CUstream stream) {
  return run<REAL_ADDRESS(cuGraphUpload_ptsz), Action::kUpload, Twin::kPerThread>(graph, stream);
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  return run<REAL_ADDRESS(cuGraphLaunch), Action::kLaunch, Twin::kLegacy>(graph, stream);
}

CUresult cuGraphLaunch_ptsz(CUgraphExec graph, CUstream stream) {
  return run<REAL_ADDRESS(cuGraphLaunch_ptsz), Action::kLaunch, Twin::kPerThread>(graph, stream);
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
  const CUresult result = REAL(cuDeviceGraphMemTrim)(device);
  Process* process = Process::running();
  if (Gpu* gpu = process != nullptr ? process->gpu(device) : nullptr) {
    process->locked([&] { gpu->refresh_reservoirs(); });
  }
  return result;
}
