// Stream-ordered allocation. A pool keeps what is freed until it is trimmed.
#include <sys/mman.h>

#include <algorithm>

#include "cuda/capture.h"
#include "cuda/memory.h"

namespace sim::cuda {
namespace {

constexpr int kManaged = 2;  // A type of allocation.

struct Pool;
auto& pools = immortal<std::vector<Pool*>>();

// Addresses come first, by best fit, and memory is needed for every chunk of them that is in use.
// The rest of what is reserved can be moved to wherever it is needed next.
struct Pool : Object, Heap {
  Pool(std::optional<int> place, const PoolProperties& wanted)
      : gpu(place),
        properties(wanted),
        charge(place.value_or(0), wanted.type == kManaged ? Charge::kManaged : Charge::kPinned) {
    gaps.give(base, span);
    pools.push_back(this);
  }
  ~Pool() override {
    std::erase(pools, this);
    address_space().release(base, span);
  }

  void count_users(Address address, uint64_t size, int change) {
    for (uint64_t chunk = (address - base) / kPoolChunk; chunk * kPoolChunk < address - base + size;
         ++chunk) {
      chunk_users[chunk] += change;
      if (chunk_users[chunk] == 0) chunk_users.erase(chunk);
    }
  }
  uint64_t needed() const { return chunk_users.size() * kPoolChunk; }

  void reserve(uint64_t bytes) {
    if (gpu) charge.resize(bytes);
    reserved = bytes;
    reserved_high = std::max(reserved_high, reserved);
  }
  void trim(uint64_t keep) {
    if (keep < reserved && needed() < reserved) {
      reserve(std::max(needed(), round_up(keep, kPoolChunk)));
    }
  }

  Address allocate(uint64_t size) {
    const auto address = size <= span ? gaps.take(round_up(size, kAlignment)) : std::nullopt;
    if (!address) fail(kOutOfMemory);
    count_users(*address, size, 1);
    used += size;
    try {
      require(properties.max_size == 0 || needed() <= round_up(properties.max_size, kPoolChunk),
              kOutOfMemory);
      if (needed() > reserved) reserve(needed());
    } catch (const Failure&) {
      release(*address, size);
      throw;
    }
    used_high = std::max(used_high, used);
    return *address;
  }

  void release(Address address, uint64_t size) override {
    count_users(address, size, -1);
    gaps.give(address, round_up(size, kAlignment));
    used -= size;
  }

  std::optional<int> gpu;
  PoolProperties properties;
  bool is_default = false, imported = false;
  Charge charge;
  uint64_t span = 4 * round_up(process().machine.gpus[charge.gpu()].memory, kPoolChunk);
  Address base = address_space().reserve(span);
  FreeRanges gaps;
  std::unordered_map<uint64_t, int> chunk_users;
  std::array<int, 3> reuse_policies = {1, 1, 1};
  uint64_t release_threshold = 0, reserved = 0, reserved_high = 0, used = 0, used_high = 0;
};

enum PoolAttribute : uint8_t {
  kLastPolicy = 3,
  kThreshold,
  kReserved,
  kReservedHigh,
  kUsed,
  kUsedHigh
};

std::array<Handle, kMaxDevices> default_pools, chosen_pools;

Handle default_pool(int gpu) {
  if (default_pools[gpu] == nullptr) {
    const auto pool = std::make_shared<Pool>(gpu, PoolProperties{});
    pool->is_default = true;
    default_pools[gpu] = publish(pool, nullptr);
  }
  return default_pools[gpu];
}

Handle current_pool(int gpu) {
  return chosen_pools[gpu] != nullptr ? chosen_pools[gpu] : default_pool(gpu);
}

Pool& find_pool(Handle handle) { return find<Pool>(handle, kInvalidValue); }

Address allocate_in_order(Stream& stream, Handle handle, uint64_t size) {
  const auto pool = share<Pool>(handle, kInvalidValue);
  require(!pool->imported);
  if (size == 0) return 0;
  if (Graph* graph = capturing_graph(stream)) {
    if (!pool->gpu) fail(kNotSupported);
    return append_captured(stream, *graph, allocation_node(*pool->gpu, size)).address;
  }
  const Address address = pool->allocate(size);
  add_allocation(address, {Allocation::kStreamOrdered, pool->gpu, size, pool, nullptr});
  return address;
}

}  // namespace

void trim_pools() {
  finish_frees();
  for (Pool* pool : pools) pool->trim(pool->release_threshold);
}

void empty_pools(int gpu) {
  for (Pool* pool : pools) {
    if (pool->gpu == gpu) pool->trim(0);
  }
}

STREAM_ENTRY(cuMemAllocAsync, 11020, 11020, (Address * out, size_t size, Handle stream),
             (out, size, stream)) {
  return report(out, [&] {
    Stream& target = find_stream(stream);
    return allocate_in_order(target, current_pool(target.gpu), size);
  });
}

STREAM_ENTRY(cuMemAllocFromPoolAsync, 11020, 11020,
             (Address * out, size_t size, Handle pool, Handle stream), (out, size, pool, stream)) {
  return report(out, [&] { return allocate_in_order(find_stream(stream), pool, size); });
}

STREAM_ENTRY(cuMemFreeAsync, 11020, 11020, (Address address, Handle stream), (address, stream)) {
  return call([&] {
    Stream& target = find_stream(stream);
    if (Graph* graph = capturing_graph(target)) {
      append_captured(target, *graph, free_node(address));
    } else if (address != 0) {
      free_in_order(address, target);
    }
  });
}

ENTRY(cuDeviceGetDefaultMemPool, 11020, (Handle * out, int ordinal)) {
  return report(out, [&] { return default_pool(process().gpu(ordinal)); });
}

ENTRY(cuDeviceGetMemPool, 11020, (Handle * out, int ordinal)) {
  return report(out, [&] { return current_pool(process().gpu(ordinal)); });
}

ENTRY(cuDeviceSetMemPool, 11020, (int ordinal, Handle pool)) {
  return call([&] {
    const int gpu = process().gpu(ordinal);
    require(find_pool(pool).gpu == gpu && !find_pool(pool).imported);
    chosen_pools[gpu] = pool;
  });
}

ENTRY(cuMemPoolCreate, 11020, (Handle * out, const PoolProperties* properties)) {
  return report(out, [&] {
    const bool is_managed = at(properties).type == kManaged;
    require(is_managed || properties->type == kPinned);
    const std::optional<int> gpu = is_managed && properties->location.type != Location::kDevice
                                       ? process().gpu(0)
                                       : process().gpu_at(properties->location);
    return publish(std::make_shared<Pool>(gpu, *properties), nullptr);
  });
}

// Its memory is released only once its last allocation has been freed.
ENTRY(cuMemPoolDestroy, 11020, (Handle pool)) {
  return call([&] {
    require(!find_pool(pool).is_default);
    std::replace(chosen_pools.begin(), chosen_pools.end(), pool, Handle{});
    process().objects.erase(pool);
  });
}

// No kernel runs, so access is never checked.
ENTRY(cuMemPoolSetAccess, 11020, (Handle pool, const void* access, size_t count)) {
  return call([&] {
    find_pool(pool);
    require(access != nullptr || count == 0);
  });
}

ENTRY(cuMemPoolTrimTo, 11020, (Handle pool, size_t keep)) {
  return call([&] { find_pool(pool).trim(keep); });
}

ENTRY(cuMemPoolGetAttribute, 11020, (Handle handle, int which, void* out)) {
  return call([&] {
    const Pool& pool = find_pool(handle);
    require(which > 0 && which <= kUsedHigh);
    require(!process().machine.take_failure(Knob::pool_query_failures), kUnknown);
    const uint64_t sizes[] = {pool.release_threshold, pool.reserved, pool.reserved_high, pool.used,
                              pool.used_high};
    if (which <= kLastPolicy) {
      at(static_cast<int*>(out)) = pool.reuse_policies[which - 1];
    } else {
      at(static_cast<uint64_t*>(out)) = sizes[which - kThreshold];
    }
  });
}

ENTRY(cuMemPoolSetAttribute, 11020, (Handle handle, int which, const void* value)) {
  return call([&] {
    Pool& pool = find_pool(handle);
    if (which > 0 && which <= kLastPolicy) {
      pool.reuse_policies[which - 1] = at(static_cast<const int*>(value));
    } else if (const uint64_t size = at(static_cast<const uint64_t*>(value)); which == kThreshold) {
      pool.release_threshold = size;
    } else if (which == kReservedHigh && size == 0) {
      pool.reserved_high = pool.reserved;
    } else {
      require(which == kUsedHigh && size == 0);
      pool.used_high = pool.used;
    }
  });
}

ENTRY(cuMemPoolExportToShareableHandle, 11020,
      (int* out, Handle handle, int type, uint64_t /*flags*/)) {
  return report(out, [&] {
    const Pool& pool = find_pool(handle);
    require(type == kPosixDescriptor && (pool.properties.handle_types & type) != 0);
    const Fd file(memfd_create("pool", MFD_CLOEXEC));
    require(write(file.get(), &pool.gpu, sizeof pool.gpu) == sizeof pool.gpu, kOperatingSystem);
    return dup(file.get());
  });
}

ENTRY(cuMemPoolImportFromShareableHandle, 11020,
      (Handle * out, intptr_t descriptor, int type, uint64_t /*flags*/)) {
  return report(out, [&] {
    std::optional<int> gpu;
    require(type == kPosixDescriptor &&
            pread(static_cast<int>(descriptor), &gpu, sizeof gpu, 0) == sizeof gpu);
    if (gpu) process().ordinal(*gpu);
    const auto pool = std::make_shared<Pool>(gpu, PoolProperties{});
    pool->imported = true;
    return publish(pool, nullptr);
  });
}

ENTRY(cuMemPoolExportPointer, 11020, (SharedPointer * out, Address address)) {
  return report(out, [&] {
    require(at(find_allocation(address)).kind == Allocation::kStreamOrdered);
    return export_pointer(*find_allocation(address));
  });
}

ENTRY(cuMemPoolImportPointer, 11020, (Address * out, Handle pool, const SharedPointer* shared)) {
  return report(out, [&] {
    require(find_pool(pool).imported);
    return import_pointer(at(shared), Allocation::kStreamOrdered, nullptr);
  });
}

}  // namespace sim::cuda
