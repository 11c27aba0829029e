// Copies, fills, and a stream's reads and writes of single values. They keep their order in a
// stream, and take none of the GPU's time.
#include <cstring>

#include "cuda/capture.h"
#include "cuda/contents.h"
#include "cuda/memory.h"
#include "cuda/pointer.h"

namespace sim::cuda {
namespace {

// A larger copy from the host leaves zeros, so that loading a model takes no host memory.
constexpr uint64_t kLargestKept = kMiB;

enum class Timing : uint8_t { kSynchronous, kAsynchronous };

char* on_host(Address address) { return reinterpret_cast<char*>(address); }
bool is_pageable(Address address) { return !is_device_address(address) && !pinned_at(address); }

// Rows of equal width, each `pitch` bytes after the last.
struct Rows {
  Address start;
  uint64_t pitch = 0;

  Address operator[](uint64_t row) const { return start + row * pitch; }
};
struct Area {
  uint64_t width, height = 1;

  uint64_t bytes() const { return width * height; }
};

// A graph's own allocations do not exist until it is launched, so a capture checks nothing.
void require_memory(const Stream& stream, const Rows& rows, const Area& area) {
  require(rows.start != 0 && (area.height == 1 || area.width <= rows.pitch));
  if (stream.capture || !is_device_address(rows.start)) return;
  const Address end = rows[area.height - 1] + area.width;
  require(end > rows.start);
  for (Address next = rows.start; next < end;) {
    const auto region = region_at(next);
    if (!region) fail(kInvalidValue);
    next = region->start + region->size;
  }
}

void copy_now(const Rows& to, const Rows& from, const Area& area) {
  for (uint64_t row = 0; row < area.height; ++row) {
    if (is_device_address(to.start) && is_device_address(from.start)) {
      contents::copy(to[row], from[row], area.width);
    } else if (is_device_address(to.start)) {
      const uint64_t kept = area.bytes() <= kLargestKept ? area.width : 0;
      contents::write(to[row], area.width, std::string(on_host(from[row]), kept));
    } else if (is_device_address(from.start)) {
      contents::read({on_host(to[row]), area.width}, from[row]);
    } else {
      std::memmove(on_host(to[row]), on_host(from[row]), area.width);
    }
  }
}

// A small copy from pageable memory to the device is staged, so that the call need not wait.
work::Access staged_copy(const Rows& to, const Rows& from, const Area& area) {
  std::string staged(area.bytes(), '\0');
  copy_now({reinterpret_cast<Address>(staged.data()), area.width}, from, area);
  return {Node::kCopy, [to, area, staged = std::move(staged)] {
            copy_now(to, {reinterpret_cast<Address>(staged.data()), area.width}, area);
          }};
}

// It blocks as NVIDIA's page "API synchronization behavior" says.
Result copy(const Rows& to, const Rows& from, const Area& area, Handle handle, Timing timing) {
  return call([&] {
    const auto stream = find_stream(handle).shared_from_this();
    if (area.bytes() == 0) return;
    require_memory(*stream, to, area);
    require_memory(*stream, from, area);
    const bool to_device = is_device_address(to.start);
    const bool staged = to_device && is_pageable(from.start) && area.bytes() <= kLargestKept;
    const bool blocks = timing == Timing::kSynchronous
                            ? !to_device || !is_device_address(from.start)
                            : !staged && (is_pageable(to.start) || is_pageable(from.start));
    if (timing == Timing::kSynchronous && stream->capture) {
      invalidate(*stream->capture, kCaptureUnsupported);
    }
    submit(*stream, staged ? staged_copy(to, from, area)
                           : work::Access{Node::kCopy, [=] { copy_now(to, from, area); }});
    if (blocks && !stream->capture) finish_work(*stream);
  });
}

// CUDA_MEMCPY2D.
struct Rectangle {
  struct End {
    static constexpr int kHost = 1, kArray = 3;

    size_t x, y;
    int type;
    Address host, device;
    Handle array;
    size_t pitch;

    Rows rows() const { return {(type == kHost ? host : device) + y * pitch + x, pitch}; }
  } from, to;
  Area area;
};

Result copy(const Rectangle* rectangle, Handle stream, Timing timing) {
  if (rectangle == nullptr) return kInvalidValue;
  const auto& [from, to, area] = *rectangle;
  if (from.type == Rectangle::End::kArray || to.type == Rectangle::End::kArray)
    return kNotSupported;
  return copy(to.rows(), from.rows(), area, stream, timing);
}

template <typename Value>
void fill_now(Address to, uint64_t count, Value value) {
  const std::string pattern(reinterpret_cast<const char*>(&value), sizeof value);
  if (is_device_address(to)) return contents::write(to, count * sizeof value, pattern);
  std::fill_n(reinterpret_cast<Value*>(to), count, value);
}

template <typename Value>
void require_values(const Stream& stream, Address address, uint64_t count) {
  require(address % sizeof(Value) == 0 && !is_pageable(address) && count <= kLargestAllocation);
  require_memory(stream, {address}, {count * sizeof(Value)});
}

template <typename Value>
Result fill(Address to, Value value, uint64_t count, Handle handle, Node::Kind kind = Node::kFill) {
  return call([&] {
    Stream& stream = find_stream(handle);
    if (count == 0) return;
    require_values<Value>(stream, to, count);
    submit(stream, work::Access{kind, [=] { fill_now(to, count, value); }});
  });
}

template <typename Value>
Result await_value(Handle handle, Address address, Value wanted, unsigned flags) {
  return call([&] {
    enum Test : uint8_t { kAtLeast, kEqual, kAnd, kNor };
    Stream& stream = find_stream(handle);
    require(flags <= kNor);
    require_values<Value>(stream, address, 1);
    submit(stream, work::Poll{[=] {
             Value value{};
             copy_now({reinterpret_cast<Address>(&value)}, {address}, {sizeof value});
             const std::array passes = {static_cast<std::make_signed_t<Value>>(value - wanted) >= 0,
                                        value == wanted, (value & wanted) != 0,
                                        ~(value | wanted) != 0};
             return passes[flags];
           }});
  });
}

}  // namespace

// Addresses are unified, so the direction in a call's name adds nothing.
#define COPY_ENTRIES(synchronous, asynchronous, since)                                            \
  DEFAULT_STREAM_ENTRY(synchronous, since, (Address to, Address from, size_t size),               \
                       copy({to}, {from}, {size}, stream, Timing::kSynchronous))                  \
  STREAM_ENTRY(asynchronous, since, 7000, (Address to, Address from, size_t size, Handle stream), \
               (to, from, size, stream)) {                                                        \
    return copy({to}, {from}, {size}, stream, Timing::kAsynchronous);                             \
  }

COPY_ENTRIES(cuMemcpy, cuMemcpyAsync, 4000)
COPY_ENTRIES(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, 3020)
COPY_ENTRIES(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, 3020)
COPY_ENTRIES(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, 3020)

DEFAULT_STREAM_ENTRY(cuMemcpyPeer, 4000,
                     (Address to, Context*, Address from, Context*, size_t size),
                     copy({to}, {from}, {size}, stream, Timing::kSynchronous))

STREAM_ENTRY(cuMemcpyPeerAsync, 4000, 7000,
             (Address to, Context*, Address from, Context*, size_t size, Handle stream),
             (to, nullptr, from, nullptr, size, stream)) {
  return copy({to}, {from}, {size}, stream, Timing::kAsynchronous);
}

DEFAULT_STREAM_ENTRY(cuMemcpy2D_v2, 3020, (const Rectangle* rectangle),
                     copy(rectangle, stream, Timing::kSynchronous))
DEFAULT_STREAM_ENTRY(cuMemcpy2DUnaligned_v2, 3020, (const Rectangle* rectangle),
                     copy(rectangle, stream, Timing::kSynchronous))

STREAM_ENTRY(cuMemcpy2DAsync_v2, 3020, 7000, (const Rectangle* rectangle, Handle stream),
             (rectangle, stream)) {
  return copy(rectangle, stream, Timing::kAsynchronous);
}

#define FILL_ENTRIES(bits)                                                      \
  DEFAULT_STREAM_ENTRY(cuMemsetD##bits##_v2, 3020,                              \
                       (Address to, uint##bits##_t value, size_t count),        \
                       fill(to, value, count, stream))                          \
  STREAM_ENTRY(cuMemsetD##bits##Async, 3020, 7000,                              \
               (Address to, uint##bits##_t value, size_t count, Handle stream), \
               (to, value, count, stream)) {                                    \
    return fill(to, value, count, stream);                                      \
  }

FILL_ENTRIES(8)
FILL_ENTRIES(16)
FILL_ENTRIES(32)

#define VALUE_ENTRIES(bits, suffix, since)                                             \
  STREAM_ENTRY(cuStreamWaitValue##bits##suffix, since, since,                          \
               (Handle stream, Address address, uint##bits##_t value, unsigned flags), \
               (stream, address, value, flags)) {                                      \
    return await_value(stream, address, value, flags);                                 \
  }                                                                                    \
  STREAM_ENTRY(cuStreamWriteValue##bits##suffix, since, since,                         \
               (Handle stream, Address address, uint##bits##_t value, unsigned flags), \
               (stream, address, value, flags)) {                                      \
    return flags <= 1 ? fill(address, value, 1, stream, Node::kValue) : kInvalidValue; \
  }

VALUE_ENTRIES(32, , 8000)
VALUE_ENTRIES(64, , 9000)
VALUE_ENTRIES(32, _v2, 11070)
VALUE_ENTRIES(64, _v2, 11070)

}  // namespace sim::cuda
