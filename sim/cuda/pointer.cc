#include "cuda/pointer.h"

#include "cuda/memory.h"

namespace sim::cuda {
namespace {

Region known_region(Address address, Result otherwise) {
  const auto region = region_at(address);
  if (!region) fail(otherwise);
  return *region;
}

// An unknown address has the null value of each attribute.
void store_attribute(void* out, int which, Address address, const std::optional<Region>& known) {
  constexpr int kHostMemory = 1, kDeviceMemory = 2, kNoOrdinal = -2;
  const Region region = known.value_or(Region{});
  const auto store = [&]<typename T>(T value) { at(static_cast<T*>(out)) = value; };
  switch (which) {
    case 1:
      return store(region.context);
    case 2:
      return store(!known ? 0 : region.gpu ? kDeviceMemory : kHostMemory);
    case 3:
      return store(known ? address : 0);  // As the device sees it, and then the host.
    case 4:
      return store(!region.gpu || region.managed ? address : 0);
    case 8:
      return store(int{region.managed});
    case 9:
      if (region.gpu) return store(process().ordinal(*region.gpu));
      return store(region.context != nullptr ? process().ordinal(region.context->gpu) : kNoOrdinal);
    case 11:
      return store(region.start);
    case 12:
      return store(region.size);
    default:
      fail(kInvalidValue);
  }
}

template <typename Size>
Result report_range(Size* base, Size* size, Address address) {
  return call([&] {
    const Region region = known_region(address, kNotFound);
    store_if_wanted(base, region.start);
    store_if_wanted(size, region.size);
  });
}

}  // namespace

std::optional<Region> region_at(Address address) {
  if (auto allocation = allocation_at(address)) return allocation;
  if (auto mapping = mapping_at(address)) return mapping;
  return pinned_at(address);
}

ENTRY(cuMemGetAddressRange_v2, 3020, (Address * base, size_t* size, Address address)) {
  return report_range(base, size, address);
}
ENTRY(cuMemGetAddressRange, 2000, (unsigned* base, unsigned* size, unsigned address)) {
  return report_range(base, size, address);
}

ENTRY(cuPointerGetAttribute, 4000, (void* out, int which, Address address)) {
  return call([&] { store_attribute(out, which, address, known_region(address, kInvalidValue)); });
}

ENTRY(cuPointerGetAttributes, 7000,
      (unsigned count, const int* which, void** out, Address address)) {
  return call([&] {
    require(which != nullptr && out != nullptr);
    const auto region = region_at(address);
    for (unsigned i = 0; i < count; ++i) store_attribute(out[i], which[i], address, region);
  });
}

}  // namespace sim::cuda
