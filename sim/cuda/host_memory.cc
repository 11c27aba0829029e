// Pinned memory, which the driver allocates or the program registers. It is real memory.
#include <cstdlib>
#include <map>

#include "cuda/capture.h"
#include "cuda/memory.h"
#include "cuda/pointer.h"

namespace sim::cuda {
namespace {

constexpr size_t kHostPage = 4096;

struct Pinned {
  uint64_t size;
  unsigned flags;
  Context* context;
  std::shared_ptr<void> owned;  // Null if it was only registered.
};
auto& pinned = immortal<std::map<Address, Pinned>>();

const Pinned& find_pinned(Address address) {
  const auto found = covering(pinned, address);
  require(found != pinned.end());
  return found->second;
}

enum class Source : uint8_t { kAllocated, kRegistered };

// A copy that is still queued may use the memory, so this waits for the context's work.
Result unpin(Address address, Source source, Result otherwise) {
  return call([&] {
    const auto found = pinned.find(address);
    require(found != pinned.end(), otherwise);
    require((found->second.owned != nullptr) == (source == Source::kAllocated), otherwise);
    finish_work(*found->second.context);
    pinned.erase(address);
  });
}

}  // namespace

std::optional<Region> pinned_at(Address address) {
  const auto found = covering(pinned, address);
  if (found == pinned.end()) return std::nullopt;
  return Region{
      .start = found->first, .size = found->second.size, .context = found->second.context};
}

void free_host_memory(const Context& context) {
  std::erase_if(pinned, [&](const auto& entry) { return entry.second.context == &context; });
}

ENTRY(cuMemHostAlloc, 2020, (void** out, size_t size, unsigned flags)) {
  return report(out, [&] {
    Context& context = current_context();
    forbid_during_capture();
    require(size <= kLargestAllocation, kOutOfMemory);
    const std::shared_ptr<void> memory(std::aligned_alloc(kHostPage, round_up(size + 1, kHostPage)),
                                       std::free);
    require(memory != nullptr, kOutOfMemory);
    pinned[reinterpret_cast<Address>(memory.get())] = {size, flags, &context, memory};
    return memory.get();
  });
}
ENTRY(cuMemAllocHost_v2, 3020, (void** out, size_t size)) { return cuMemHostAlloc(out, size, 0); }
ENTRY(cuMemAllocHost, 2000, (void** out, unsigned size)) { return cuMemHostAlloc(out, size, 0); }

ENTRY(cuMemFreeHost, 2000, (Address address)) {
  return unpin(address, Source::kAllocated, kInvalidValue);
}

ENTRY(cuMemHostRegister_v2, 6050, (Address address, size_t size, unsigned flags)) {
  return call([&] {
    Context& context = current_context();
    require(address != 0 && size > 0 && !is_device_address(address));
    require(!overlaps(pinned, address, size), kAlreadyRegistered);
    pinned[address] = {size, flags, &context};
  });
}
ENTRY(cuMemHostRegister, 4000, (Address address, size_t size, unsigned flags)) {
  return cuMemHostRegister_v2(address, size, flags);
}

ENTRY(cuMemHostUnregister, 4000, (Address address)) {
  return unpin(address, Source::kRegistered, kNotRegistered);
}

// Addresses are unified, so the device's is the host's.
ENTRY(cuMemHostGetDevicePointer_v2, 3020, (Address * out, Address address, unsigned flags)) {
  return report(out, [&] {
    require(flags == 0);
    find_pinned(address);
    return address;
  });
}

ENTRY(cuMemHostGetFlags, 2030, (unsigned* out, Address address)) {
  return report(out, [&] { return find_pinned(address).flags; });
}

}  // namespace sim::cuda
