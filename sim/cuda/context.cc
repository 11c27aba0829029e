#include "cuda/context.h"

#include <algorithm>
#include <deque>

#include "cuda/device.h"
#include "cuda/memory.h"
#include "cuda/stream.h"

namespace sim::cuda {
namespace {

enum Limit : uint8_t { kStackSize, kPrintfBuffer, kMallocHeap };
constexpr std::array<size_t, 7> kDefaultLimits = {1024, 1280 << 10, 8 * kMiB, 2, 2048, 64, 0};

auto& contexts = immortal<std::deque<Context>>();

// Plain data, since exit handlers call the driver after thread-local destructors have run.
thread_local struct ContextStack {
  std::array<Context*, 64> entries;
  size_t depth;

  Context* top() const { return depth > 0 ? entries[depth - 1] : nullptr; }
  void push(Context* context) {
    require(depth < entries.size(), kOutOfMemory);
    entries[depth++] = context;
  }
  Context* pop() { return depth > 0 ? entries[--depth] : nullptr; }
} stack;

// Its partition of the GPU is not modelled.
struct GreenContext : Object {
  Context* converted = nullptr;
};

template <typename Matches>
Context* search(Matches matches) {
  const auto found = std::find_if(contexts.begin(), contexts.end(), matches);
  return found == contexts.end() ? nullptr : &*found;
}

Context& known_context(const Context* handle) {
  Context* context = search([&](const Context& other) { return &other == handle; });
  if (context == nullptr) fail(kInvalidContext);
  return *context;
}

Context& primary_context(int ordinal) {
  const int gpu = process().gpu(ordinal);
  Context* context =
      search([&](const Context& other) { return other.primary && other.gpu == gpu; });
  return context != nullptr ? *context : contexts.emplace_back(Context{gpu, true});
}

Context& spare_context() {
  Context* context = search([](const Context& other) {
    return !other.primary && !other.live && other.parent == nullptr;
  });
  return context != nullptr ? *context : contexts.emplace_back();
}

// A copy, since waiting for one lets other threads add contexts.
std::vector<Context*> green_contexts_of(const Context& primary) {
  std::vector<Context*> found;
  for (Context& other : contexts) {
    if (other.parent == &primary) found.push_back(&other);
  }
  return found;
}

void activate(Context& context) {
  Process& self = process();
  require_health(context.gpu);
  if (const AccountId server = self.account.parent; server != 0) {
    require(self.machine.account(server).server_state == ServerState::kActive, kMpsServerNotReady);
  }
  const auto admission = self.machine.open_context(context.gpu, self.id());
  require(admission != Machine::Admission::kUnavailable, kDeviceUnavailable);
  require(admission != Machine::Admission::kTooManyClients, kMpsMaxClients);
  auto resources = std::make_unique<Context::Resources>(context.gpu);
  try {
    // As on a real GPU, NVML lists the process before the context is complete.
    const uint64_t cost = self.machine.get(Knob::context_memory, context.gpu);
    resources->footprint.resize(cost / 2);
    sleep_for(self.machine.get(Knob::context_time, context.gpu));
    resources->footprint.resize(cost);
  } catch (const Failure&) {
    --self.account.gpus[context.gpu].contexts;
    throw;
  }
  static uint64_t count = 0;
  context.id = ++count;
  resources->limits = kDefaultLimits;
  context.live = std::move(resources);
  add_stream(context, true);
}

void deactivate(Context& context) {
  for (Context* green : green_contexts_of(context)) deactivate(*green);
  if (!context.live) return;
  close_streams(context);
  if (!context.live) return;  // Another thread was quicker while this one waited.
  std::erase_if(process().objects,
                [&](const auto& entry) { return entry.second->context == &context; });
  free_allocations(context);
  free_host_memory(context);
  context.live.reset();
  if (context.parent == nullptr) --process().account.gpus[context.gpu].contexts;
}

void destroy_created(Context& context) {
  require(!context.owner().primary, kInvalidContext);
  deactivate(context);
  if (stack.top() == &context) stack.pop();
}

// The defaults are part of the footprint. Every thread that can be resident has a stack.
uint64_t memory_for(const std::array<size_t, 7>& limits, int gpu) {
  const auto extra = [&](Limit limit) {
    return limits[limit] - std::min(limits[limit], kDefaultLimits[limit]);
  };
  const uint64_t threads = uint64_t{kThreadsOnSm} * process().sm_count(gpu);
  return round_up(extra(kStackSize) * threads + extra(kPrintfBuffer) + extra(kMallocHeap), kBlock);
}

}  // namespace

void require_health(int gpu) {
  const Result error = process().account.error;
  require(error == kSuccess, error);
  require(process().machine.get(Knob::gpu_lost, gpu) == 0, kUnknown);
}

Context& context_on_top() {
  Context* context = stack.top();
  if (context == nullptr) fail(kInvalidContext);
  require(context->live != nullptr, kContextDestroyed);
  require_health(context->gpu);
  return *context;
}

Context& find_context(const Context* handle) {
  Context& context = known_context(handle != nullptr ? handle : stack.top());
  require(context.live != nullptr, kContextDestroyed);
  return context;
}

uint64_t thread_serial() {
  static std::atomic<uint64_t> count;
  thread_local const uint64_t serial = ++count;
  return serial;
}

ENTRY(cuDevicePrimaryCtxRetain, 7000, (Context * *out, int ordinal)) {
  return report(out, [&] {
    Context& context = primary_context(ordinal);
    if (!context.live) activate(context);
    ++context.references;
    return &context;
  });
}

ENTRY(cuDevicePrimaryCtxRelease_v2, 11000, (int ordinal)) {
  return call([&] {
    Context& context = primary_context(ordinal);
    require(context.references > 0, kInvalidContext);
    if (--context.references == 0) deactivate(context);
  });
}
ENTRY(cuDevicePrimaryCtxRelease, 7000, (int ordinal)) {
  return cuDevicePrimaryCtxRelease_v2(ordinal);
}

// Resetting releases nothing: those who retained the context must still release it.
ENTRY(cuDevicePrimaryCtxReset_v2, 11000, (int ordinal)) {
  return call([&] { deactivate(primary_context(ordinal)); });
}
ENTRY(cuDevicePrimaryCtxReset, 7000, (int ordinal)) { return cuDevicePrimaryCtxReset_v2(ordinal); }

ENTRY(cuDevicePrimaryCtxSetFlags_v2, 11000, (int ordinal, unsigned flags)) {
  return call([&] { primary_context(ordinal).flags = flags; });
}
ENTRY(cuDevicePrimaryCtxSetFlags, 7000, (int ordinal, unsigned flags)) {
  return cuDevicePrimaryCtxSetFlags_v2(ordinal, flags);
}

ENTRY(cuDevicePrimaryCtxGetState, 7000, (int ordinal, unsigned* flags, int* active)) {
  return call([&] {
    at(flags) = primary_context(ordinal).flags;
    at(active) = primary_context(ordinal).live != nullptr;
  });
}

ENTRY(cuCtxCreate_v2, 3020, (Context * *out, unsigned flags, int ordinal)) {
  return report(out, [&] {
    const int gpu = process().gpu(ordinal);
    Context* context = &spare_context();
    *context = {.gpu = gpu, .flags = flags, .references = 1};
    activate(*context);
    stack.push(context);
    return context;
  });
}
ENTRY(cuCtxCreate, 2000, (Context * *out, unsigned flags, int ordinal)) {
  return cuCtxCreate_v2(out, flags, ordinal);
}
ENTRY(cuCtxCreate_v3, 11040,
      (Context * *out, void* /*affinity*/, int /*count*/, unsigned flags, int ordinal)) {
  return cuCtxCreate_v2(out, flags, ordinal);
}
ENTRY(cuCtxCreate_v4, 12050, (Context * *out, void* /*parameters*/, unsigned flags, int ordinal)) {
  return cuCtxCreate_v2(out, flags, ordinal);
}

ENTRY(cuCtxDestroy_v2, 4000, (Context * context)) {
  return call([&] { destroy_created(find_context(&at(context))); });
}
ENTRY(cuCtxDestroy, 2000, (Context * context)) { return cuCtxDestroy_v2(context); }

ENTRY(cuCtxAttach, 2000, (Context * *out, unsigned /*flags*/)) {
  return report(out, [] {
    ++current_context().references;
    return &current_context();
  });
}

ENTRY(cuCtxDetach, 2000, (Context * context)) {
  return call([&] {
    require(context == &current_context() && !context->primary, kInvalidContext);
    if (--context->references == 0) destroy_created(*context);
  });
}

ENTRY(cuGreenCtxCreate, 12040,
      (Handle * out, const void* /*resources*/, int ordinal, unsigned flags)) {
  if (out == nullptr || flags != 1) return kInvalidValue;  // It must have a default stream.
  Context* primary = nullptr;
  if (const Result result = cuDevicePrimaryCtxRetain(&primary, ordinal); result != kSuccess) {
    return result;
  }
  return report(out, [&] {
    const auto green = std::make_shared<GreenContext>();
    Context& context = spare_context();
    context = {.gpu = primary->gpu, .id = primary->id, .green = green.get(), .parent = primary};
    context.live = std::make_unique<Context::Resources>(context.gpu);
    add_stream(context, true);
    green->converted = &context;
    return publish(green, nullptr);
  });
}

ENTRY(cuCtxFromGreenCtx, 12040, (Context * *out, Handle green)) {
  return report(out, [&] { return find<GreenContext>(green, kInvalidContext).converted; });
}

ENTRY(cuGreenCtxDestroy, 12040, (Handle green)) {
  return call([&] {
    Context& context = *find<GreenContext>(green, kInvalidContext).converted;
    process().objects.erase(green);
    deactivate(context);
    Context& primary = *std::exchange(context.parent, nullptr);
    if (--primary.references == 0) deactivate(primary);
  });
}

ENTRY(cuCtxGetCurrent, 4000, (Context * *out)) {
  return report(out, [] { return stack.top(); });
}

ENTRY(cuCtxSetCurrent, 4000, (Context * context)) {
  return call([&] {
    if (context != nullptr) known_context(context);
    stack.pop();
    if (context != nullptr) stack.push(context);
  });
}

ENTRY(cuCtxPushCurrent_v2, 4000, (Context * context)) {
  return call([&] { stack.push(&known_context(context)); });
}
ENTRY(cuCtxPushCurrent, 2000, (Context * context)) { return cuCtxPushCurrent_v2(context); }

ENTRY(cuCtxPopCurrent_v2, 4000, (Context * *out)) {
  return call([&] {
    Context* context = stack.pop();
    require(context != nullptr, kInvalidContext);
    if (out != nullptr) *out = context;
  });
}
ENTRY(cuCtxPopCurrent, 2000, (Context * *out)) { return cuCtxPopCurrent_v2(out); }

ENTRY(cuCtxGetDevice_v2, 13000, (int* out, Context* context)) {
  return report(out, [&] { return process().ordinal(find_context(context).gpu); });
}
ENTRY(cuCtxGetDevice, 2000, (int* out)) { return cuCtxGetDevice_v2(out, nullptr); }

ENTRY(cuCtxGetId, 12000, (Context * context, uint64_t* out)) {
  return report(out, [&] { return find_context(context).id; });
}

ENTRY(cuCtxGetApiVersion, 3020, (Context * context, unsigned* out)) {
  return report(out, [&] {
    find_context(context);
    return 3020;
  });
}

ENTRY(cuCtxGetFlags, 7000, (unsigned* out)) {
  return report(out, [] { return current_context().flags; });
}

ENTRY(cuCtxSynchronize_v2, 13000, (Context * context)) {
  return call([&] {
    for (Context* green : green_contexts_of(find_context(context))) {
      if (green->live) synchronize(*green);
    }
    synchronize(find_context(context));
  });
}
ENTRY(cuCtxSynchronize, 2000, ()) { return cuCtxSynchronize_v2(nullptr); }

ENTRY(cuCtxEnablePeerAccess, 4000, (Context * peer, unsigned flags)) {
  return call([&] {
    Context& context = current_context();
    require(peer != nullptr && find_context(peer).gpu != context.gpu, kInvalidContext);
    require(flags == 0);
    require(context.live->peers.insert(peer->id).second, kPeerAccessEnabled);
  });
}

ENTRY(cuCtxDisablePeerAccess, 4000, (Context * peer)) {
  return call([&] {
    require(current_context().live->peers.erase(known_context(peer).id) == 1, kNoPeerAccess);
  });
}

ENTRY(cuCtxGetLimit, 3010, (size_t * out, unsigned limit)) {
  return report(out, [&] {
    require(limit < kDefaultLimits.size(), kUnsupportedLimit);
    return current_context().live->limits[limit];
  });
}

ENTRY(cuCtxSetLimit, 3010, (unsigned limit, size_t value)) {
  return call([&] {
    Context& context = current_context();
    require(limit < kDefaultLimits.size(), kUnsupportedLimit);
    require(value <= (limit == kStackSize ? 512 << 10 : kLargestAllocation));
    auto limits = context.live->limits;
    limits[limit] = value;
    context.live->limits_memory.resize(memory_for(limits, context.gpu));
    context.live->limits = limits;
  });
}

}  // namespace sim::cuda
