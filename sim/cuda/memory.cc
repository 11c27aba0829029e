// Plain, pitched and managed memory, and the old way to share it between processes.
#include "cuda/memory.h"

#include "cuda/capture.h"
#include "cuda/pointer.h"
#include "cuda/stream.h"

namespace sim::cuda {
namespace {

constexpr uint64_t kSharedPointerMagic = 0x7265746e696f70;

auto& allocations = immortal<std::map<Address, Allocation>>();

struct PendingFree {
  Address address;
  Allocation allocation;
  std::shared_ptr<Mark> mark;
};
auto& pending_frees = immortal<std::vector<PendingFree>>();

template <typename Predicate>
void finish_frees_if(Predicate is_due) {
  for (auto next = pending_frees.begin(); next != pending_frees.end();) {
    if (!is_due(*next)) {
      ++next;
      continue;
    }
    next->allocation.heap->release(next->address, next->allocation.size);
    next = pending_frees.erase(next);
  }
}

struct UnchargedHeap : Heap {
  void release(Address address, uint64_t size) override { address_space().release(address, size); }
};

const std::shared_ptr<BlockHeap>& heap32_of(Context& context) {
  static auto& low_addresses = *new AddressSpace(kBlock, Address{1} << 32);
  auto& heap = context.live->heap32;
  if (!heap) heap = std::make_shared<BlockHeap>(context.gpu, low_addresses);
  return heap;
}

const std::shared_ptr<BlockHeap>& managed_heap_of(Context& context) {
  auto& heap = context.live->managed_heap;
  if (!heap) heap = std::make_shared<BlockHeap>(context.gpu, address_space(), Charge::kManaged);
  return heap;
}

// A `Pointer` of 32 bits makes it a call from before CUDA 3.2.
template <typename Pointer>
Pointer allocate(uint64_t size, Allocation::Kind kind = Allocation::kPlain) {
  if (const Nanos delay = process().machine.get(Knob::alloc_time, current_context().gpu);
      delay > 0) {
    process().mutex.unlock();
    sleep_for(delay);
    process().mutex.lock();
  }
  Context& context = current_context();
  require(size > 0);
  forbid_during_capture();
  const auto& heap = sizeof(Pointer) == 4           ? heap32_of(context)
                     : kind == Allocation::kManaged ? managed_heap_of(context)
                                                    : heap_of(context);
  const Address address = heap->allocate(size);
  add_allocation(address, {kind, context.gpu, size, heap, &context});
  return address;
}

template <typename Pointer, typename Size>
Result allocate_pitched(Pointer* out, Size* pitch, uint64_t width, uint64_t height,
                        unsigned element) {
  return report(out, [&] {
    require(pitch != nullptr && (element == 4 || element == 8 || element == 16));
    require(width <= INT32_MAX && height <= INT32_MAX, kOutOfMemory);
    const auto address = allocate<Pointer>(round_up(width, kAlignment) * height);
    *pitch = round_up(width, kAlignment);
    return address;
  });
}

template <typename Size>
Result report_memory(Size* free, Size* total) {
  return call([&] {
    const int gpu = current_context().gpu;
    Machine& machine = process().machine;
    const Figures figures = machine.as_shown_in(
        process().account.cgroups[0], gpu,
        {machine.usable(gpu), std::min(process().free_memory(gpu), machine.reported_free(gpu))});
    store_if_wanted(free, figures.free);
    store_if_wanted(total, figures.total);
  });
}

}  // namespace

void add_allocation(Address address, Allocation allocation) {
  allocations.emplace(address, std::move(allocation));
}

Address add_uncharged(Allocation::Kind kind, int gpu, uint64_t size, Context* context) {
  const Address address = address_space().reserve(size);
  add_allocation(address, {kind, gpu, size, std::make_shared<UnchargedHeap>(), context});
  return address;
}

std::optional<Region> allocation_at(Address address) {
  const auto found = covering(allocations, address);
  if (found == allocations.end()) return std::nullopt;
  const auto& [start, allocation] = *found;
  return Region{start, allocation.size, allocation.gpu, allocation.context,
                allocation.kind == Allocation::kManaged};
}

Allocation* find_allocation(Address address) {
  const auto found = allocations.find(address);
  return found == allocations.end() ? nullptr : &found->second;
}

void free_allocation(Address address) {
  const auto entry = allocations.extract(address);
  require(!entry.empty());
  entry.mapped().heap->release(address, entry.mapped().size);
}

void free_in_order(Address address, Stream& stream) {
  if (at(find_allocation(address)).context == nullptr) return free_allocation(address);
  const auto mark = std::make_shared<Mark>(stream.gpu);
  submit(stream, work::Place{mark});
  if (reached(*mark)) return free_allocation(address);
  const auto entry = allocations.extract(address);
  require(!entry.empty());
  pending_frees.push_back({address, entry.mapped(), mark});
}

void finish_frees() {
  finish_frees_if([](const PendingFree& pending) { return reached(*pending.mark); });
}

void free_allocations(const Context& context) {
  finish_frees_if(
      [&](const PendingFree& pending) { return pending.allocation.context == &context; });
  for (auto next = allocations.begin(); next != allocations.end();) {
    if (const auto& [address, allocation] = *next++; allocation.context == &context) {
      free_allocation(address);
    }
  }
}

SharedPointer export_pointer(const Allocation& allocation) {
  process().account.has_exported = true;
  if (!allocation.gpu) fail(kInvalidValue);
  return {kSharedPointerMagic, process().id(), static_cast<uint64_t>(*allocation.gpu),
          allocation.size};
}

Address import_pointer(const SharedPointer& shared, Allocation::Kind kind, Context* context) {
  process().account.has_imported = true;
  require(shared.magic == kSharedPointerMagic);
  require(Machine::settle() && process().machine.alive(shared.account), kInvalidHandle);
  return add_uncharged(kind, static_cast<int>(shared.gpu), shared.size, context);
}

ENTRY(cuMemAlloc_v2, 3020, (Address * out, size_t size)) {
  return report(out, [&] { return allocate<Address>(size); });
}

ENTRY(cuMemAlloc, 2000, (unsigned* out, unsigned size)) {
  return report(out, [&] { return allocate<unsigned>(size); });
}

ENTRY(cuMemAllocPitch_v2, 3020,
      (Address * out, size_t* pitch, size_t width, size_t height, unsigned element)) {
  return allocate_pitched(out, pitch, width, height, element);
}

ENTRY(cuMemAllocPitch, 2000,
      (unsigned* out, unsigned* pitch, unsigned width, unsigned height, unsigned element)) {
  return allocate_pitched(out, pitch, width, height, element);
}

ENTRY(cuMemAllocManaged, 6000, (Address * out, size_t size, unsigned flags)) {
  return report(out, [&] {
    require(flags == 1 || flags == 2);  // Attached globally, or to the host.
    return allocate<Address>(size, Allocation::kManaged);
  });
}

ENTRY(cuMemFree_v2, 3020, (Address address)) {
  return call([&] {
    current_context();
    if (address == 0) return;
    forbid_during_capture();
    const Allocation& allocation = at(find_allocation(address));
    require(allocation.kind != Allocation::kOpened && allocation.kind != Allocation::kGlobal);
    if (allocation.context != nullptr) finish_work(*allocation.context);
    free_allocation(address);
  });
}
ENTRY(cuMemFree, 2000, (unsigned address)) { return cuMemFree_v2(address); }

ENTRY(cuMemGetInfo_v2, 3020, (size_t * free, size_t* total)) { return report_memory(free, total); }
ENTRY(cuMemGetInfo, 2000, (unsigned* free, unsigned* total)) { return report_memory(free, total); }

ENTRY(cuIpcGetMemHandle, 4010, (SharedPointer * out, Address address)) {
  return report(out, [&] {
    const auto found = covering(allocations, address);
    require(found != allocations.end() && found->second.kind == Allocation::kPlain);
    return export_pointer(found->second);
  });
}

ENTRY(cuIpcOpenMemHandle_v2, 11000, (Address * out, SharedPointer shared, unsigned /*flags*/)) {
  return report(out, [&] {
    require(shared.account != process().id(), kInvalidContext);
    return import_pointer(shared, Allocation::kOpened, &current_context());
  });
}
ENTRY(cuIpcOpenMemHandle, 4010, (Address * out, SharedPointer shared, unsigned flags)) {
  return cuIpcOpenMemHandle_v2(out, shared, flags);
}

ENTRY(cuIpcCloseMemHandle, 4010, (Address address)) {
  return call([&] {
    require(at(find_allocation(address)).kind == Allocation::kOpened);
    free_allocation(address);
  });
}

}  // namespace sim::cuda
