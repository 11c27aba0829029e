// cuMemCreate and its family. Memory lives while any process has a handle to it, a mapping of it,
// or a descriptor for it, and needs no context.
#include <fcntl.h>
#include <sys/stat.h>

#include "cuda/memory.h"
#include "cuda/pointer.h"

namespace sim::cuda {
namespace {

struct Physical : Object {
  Physical(const AllocationProperties& wanted, uint64_t bytes)
      : properties(wanted),
        size(bytes),
        gpu(process().gpu_at(wanted.location)),
        charge(gpu.value_or(0)) {}
  ~Physical() override {
    if (shared.id == 0) return;
    AccountId self = process().id();
    if (!imported) process().machine.account(shared.id).parent.compare_exchange_strong(self, 0);
    shared = {};
    Machine::settle();
  }

  AllocationProperties properties;
  uint64_t size;
  std::optional<int> gpu;
  Charge charge;
  Membership shared;  // Takes over the charge at the first export.
  bool imported = false;
  int handles = 1;
};

struct Mapping {
  uint64_t size;
  std::shared_ptr<Physical> memory;
};

struct Reservation {
  uint64_t size;
  Address padded_start;
  uint64_t padded_size;
};

auto& reservations = immortal<std::map<Address, Reservation>>();
auto& mappings = immortal<std::map<Address, Mapping>>();

// The end of a run of whole mappings that fills the range exactly.
auto end_of_run(Address start, uint64_t size) {
  auto next = mappings.find(start);
  uint64_t covered = 0;
  for (; next != mappings.end() && next->first == start + covered && covered < size; ++next) {
    covered += next->second.size;
  }
  require(size > 0 && covered == size);
  return next;
}

uint64_t inode_of(int descriptor) {
  struct stat status {};
  require(fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode));
  return status.st_ino;
}

void move_to_own_account(Physical& memory) {
  auto membership = Machine::join(Role::kExport);
  if (!membership) fail(kOperatingSystem);
  if (!memory.gpu) fail(kNotSupported);
  Machine& machine = process().machine;
  memory.shared = std::move(*membership);
  machine.account(memory.shared.id).export_inode = inode_of(memory.shared.connection.get());
  machine.account(memory.shared.id).parent = process().id();
  machine.balance(*memory.gpu, memory.shared.id) = memory.size;
  memory.charge.shrink_to(0);
}

}  // namespace

std::optional<Region> mapping_at(Address address) {
  const auto found = covering(mappings, address);
  if (found == mappings.end()) return std::nullopt;
  return Region{found->first, found->second.size, found->second.memory->gpu};
}

ENTRY(cuMemGetAllocationGranularity, 10020,
      (size_t * out, const AllocationProperties* properties, int /*option*/)) {
  return report(out, [&] {
    process().gpu_at(at(properties).location);
    return kBlock;
  });
}

ENTRY(cuMemCreate, 10020,
      (Handle * out, size_t size, const AllocationProperties* properties, uint64_t flags)) {
  return report(out, [&] {
    require(size > 0 && size % kBlock == 0 && flags == 0 && at(properties).type == kPinned);
    const auto memory = std::make_shared<Physical>(*properties, size);
    if (memory->gpu) memory->charge.resize(size);
    return publish(memory, nullptr);
  });
}

ENTRY(cuMemRelease, 10020, (Handle handle)) {
  return call([&] {
    if (--find<Physical>(handle, kInvalidValue).handles == 0) process().objects.erase(handle);
  });
}

ENTRY(cuMemRetainAllocationHandle, 11000, (Handle * out, Address address)) {
  return report(out, [&] {
    const auto mapping = covering(mappings, address);
    require(mapping != mappings.end());
    ++mapping->second.memory->handles;
    return publish(mapping->second.memory, nullptr);
  });
}

ENTRY(cuMemGetAllocationPropertiesFromHandle, 10020, (AllocationProperties * out, Handle handle)) {
  return report(out, [&] { return find<Physical>(handle, kInvalidValue).properties; });
}

ENTRY(cuMemAddressReserve, 10020,
      (Address * out, size_t size, size_t alignment, Address /*hint*/, uint64_t flags)) {
  return report(out, [&] {
    require(size > 0 && size % kBlock == 0 && (alignment & (alignment - 1)) == 0 && flags == 0);
    require(size <= kLargestAllocation, kOutOfMemory);
    const Address padded = address_space().reserve(size + alignment);
    const Address start = round_up(padded, std::max(alignment, kBlock));
    reservations[start] = {size, padded, size + alignment};
    return start;
  });
}

ENTRY(cuMemAddressFree, 10020, (Address start, size_t size)) {
  return call([&] {
    const auto found = reservations.find(start);
    require(found != reservations.end() && found->second.size == size &&
            !overlaps(mappings, start, size));
    address_space().release(found->second.padded_start, found->second.padded_size);
    reservations.erase(found);
  });
}

ENTRY(cuMemMap, 10020, (Address start, size_t size, size_t offset, Handle handle, uint64_t flags)) {
  return call([&] {
    const auto memory = share<Physical>(handle, kInvalidValue);
    require(start % kBlock == 0 && size > 0 && size % kBlock == 0 && size <= memory->size &&
            flags == 0);
    require(offset == 0, kNotSupported);
    const auto reservation = covering(reservations, start);
    require(reservation != reservations.end() &&
            covering(reservations, start + size - 1) == reservation);
    require(!overlaps(mappings, start, size));
    mappings[start] = {size, memory};
  });
}

ENTRY(cuMemUnmap, 10020, (Address start, size_t size)) {
  return call([&] { mappings.erase(mappings.find(start), end_of_run(start, size)); });
}

ENTRY(cuMemSetAccess, 10020, (Address start, size_t size, const void* access, size_t count)) {
  return call([&] {
    require(access != nullptr && count > 0);
    end_of_run(start, size);
  });
}

ENTRY(cuMemExportToShareableHandle, 10020,
      (int* out, Handle handle, int type, uint64_t /*flags*/)) {
  return report(out, [&] {
    auto& memory = find<Physical>(handle, kInvalidValue);
    require(type == kPosixDescriptor && (memory.properties.handle_types & type) != 0);
    process().account.has_exported = true;
    if (memory.shared.id == 0) move_to_own_account(memory);
    return fcntl(memory.shared.connection.get(), F_DUPFD_CLOEXEC, 3);
  });
}

ENTRY(cuMemImportFromShareableHandle, 10020, (Handle * out, intptr_t shareable, int type)) {
  return report(out, [&]() -> Handle {
    require(type == kPosixDescriptor, kNotSupported);
    const int descriptor = static_cast<int>(shareable);
    const uint64_t inode = inode_of(descriptor);
    Machine& machine = process().machine;
    for (const Account& account : machine.used_accounts()) {
      if (!account.is(Role::kExport) || account.export_inode != inode) continue;
      for (const int gpu : machine.devices()) {
        const uint64_t size = machine.balance(gpu, account.id);
        if (size == 0) continue;
        const AllocationProperties properties{
            kPinned, type, {Location::kDevice, process().ordinal(gpu)}};
        const auto memory = std::make_shared<Physical>(properties, size);
        memory->shared = {Fd(fcntl(descriptor, F_DUPFD_CLOEXEC, 3)), account.id};
        memory->imported = true;
        process().account.has_imported = true;
        return publish(memory, nullptr);
      }
    }
    fail(kInvalidValue);
  });
}

}  // namespace sim::cuda
