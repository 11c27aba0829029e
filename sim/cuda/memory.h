// Device memory has addresses and a cost. contents.h has the little that is kept of its bytes.
#pragma once

#include <map>
#include <set>

#include "cuda/context.h"

namespace sim::cuda {

constexpr uint64_t kAlignment = 512;
constexpr uint64_t kBlock = 2 * kMiB;       // The GPU's page.
constexpr uint64_t kPoolChunk = 32 * kMiB;  // What pools and graph memory grow by.
constexpr uint64_t kLargestAllocation = uint64_t{1} << 42;

// A part of the address space that Linux leaves alone.
constexpr Address kFirstDeviceAddress = 0x2000'0000'0000, kEndOfDeviceAddresses = 0x5000'0000'0000;
constexpr bool is_device_address(Address address) {
  return address >= kFirstDeviceAddress && address < kEndOfDeviceAddresses;
}

// For the calls from before CUDA 3.2.
inline unsigned narrow(uint64_t bytes) { return bytes < UINT32_MAX ? bytes : UINT32_MAX; }

template <typename Size>
void store_if_wanted(Size* out, uint64_t value) {
  if (out != nullptr) *out = sizeof(Size) == 4 ? narrow(value) : value;
}

// Free addresses, handed out by best fit.
class FreeRanges {
 public:
  // Ranges are not joined across a multiple of `boundary`.
  explicit FreeRanges(uint64_t boundary = uint64_t{1} << 63) : boundary_(boundary) {}

  std::optional<Address> take(uint64_t size);
  // Joins the range with its neighbours. If that frees all between two boundaries, it is not kept,
  // and the answer is true.
  bool give(Address start, uint64_t size);

 private:
  uint64_t boundary_;
  std::map<Address, uint64_t> by_start_;
  std::set<std::pair<uint64_t, Address>> by_size_;
};

// The process's device addresses, in whole blocks. Freed ones are soon used again.
class AddressSpace {
 public:
  AddressSpace(Address start, Address end) : next_(start), end_(end) {}

  Address reserve(uint64_t size);
  void release(Address start, uint64_t size) { spare_[round_up(size, kBlock)].push_back(start); }

 private:
  Address next_, end_;
  std::unordered_map<uint64_t, std::vector<Address>> spare_;  // By size.
};
AddressSpace& address_space();

// Where an allocation goes back to.
struct Heap {
  virtual ~Heap() = default;
  virtual void release(Address address, uint64_t size) = 0;
};

// A context's ordinary memory. Small allocations share blocks, and the rest take whole ones.
class BlockHeap : public Heap {
 public:
  BlockHeap(int gpu, AddressSpace& addresses, Charge::Kind kind = Charge::kPinned)
      : charge_(gpu, kind), addresses_(addresses) {}

  Address allocate(uint64_t size);
  void release(Address address, uint64_t size) override;

 private:
  Address take_blocks(uint64_t size);
  void return_blocks(Address address, uint64_t size);

  Charge charge_;
  AddressSpace& addresses_;
  FreeRanges gaps_{kBlock};
};
const std::shared_ptr<BlockHeap>& heap_of(Context& context);

// cuMemFree can free the first three kinds.
struct Allocation {
  enum Kind : uint8_t { kPlain, kManaged, kStreamOrdered, kOpened, kGlobal };

  Kind kind;
  std::optional<int> gpu;
  uint64_t size;
  std::shared_ptr<Heap> heap;
  Context* context;  // Null if it outlives them all.
};

void add_allocation(Address address, Allocation allocation);
// Gives an address to memory that something else has paid for.
Address add_uncharged(Allocation::Kind kind, int gpu, uint64_t size, Context* context);
Allocation* find_allocation(Address address);
void free_allocation(Address address);
// A context's memory that is freed on a busy stream stays until a synchronise finds the free done.
void free_in_order(Address address, Stream& stream);
void finish_frees();
void free_allocations(const Context& context);
void free_host_memory(const Context& context);

SharedPointer export_pointer(const Allocation& allocation);
// Gives another process's allocation an address here, at no cost.
Address import_pointer(const SharedPointer& shared, Allocation::Kind kind, Context* context);

// After a synchronisation: pools let go of what they keep beyond their release thresholds.
void trim_pools();
void empty_pools(int gpu);

}  // namespace sim::cuda
